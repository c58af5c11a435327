"""The registry against the standard's schemas, and against its page in the docs."""

import runpy
from itertools import pairwise
from pathlib import Path

import pytest
from onnx import defs, helper

from ortpy.compiler.opdef.registry import OPERATORS, find, import_all_operators
from ortpy.compiler.passes.simplify.expand import NEWEST_OPSETS

DOCS = Path(__file__).parent.parent / "docs"
UNBOUNDED = (-3.4028234663852886e38, 3.4028234663852886e38)
OLDEST_OPSETS = {"": 7, "ai.onnx.ml": 1, "ai.onnx.preview": 1}


def schemas_in_force():
    """(operator, version, schema) for each version of each domain. Constants are not operators."""
    names = {(schema.domain, schema.name) for schema in defs.get_all_schemas_with_history()}
    for domain, name in sorted(names - {("", "Constant")}):
        if domain in OLDEST_OPSETS:
            for version in range(OLDEST_OPSETS[domain], NEWEST_OPSETS[domain] + 1):
                if defs.has(name, version, domain):
                    schema = defs.get_schema(name, version, domain)
                    if not schema.deprecated:
                        yield f"{domain}.{name}".lstrip("."), version, schema


def test_every_inference_operator_is_registered_at_every_version():
    missing = [(op, version) for op, version, _ in schemas_in_force() if not find(op, version)]
    assert not missing


def test_versions_of_an_operator_do_not_overlap():
    import_all_operators()
    for op, operators in OPERATORS.items():
        spans = sorted((operator.since, operator.until) for operator in operators)
        assert all(a[1] < b[0] for a, b in pairwise(spans)), op


def default_of(attribute):
    value = helper.get_attribute_value(attribute.default_value)
    if isinstance(value, list):
        return tuple(item.decode() if isinstance(item, bytes) else item for item in value)
    return value.decode() if isinstance(value, bytes) else value


def disagreements(signature, schema):
    required = [x.option == defs.OpSchema.FormalParameterOption.Single for x in schema.inputs]
    if not signature.variadic and len(signature.inputs) < schema.max_input:
        yield "takes too few inputs"
    if signature.required_inputs > max(sum(required), schema.min_input):
        yield "requires an optional input"
    for name, attribute in schema.attributes.items():
        if name not in signature.attributes:
            if not signature.takes_any_attribute and name != "consumed_inputs":
                yield f"lacks {name}"
        elif name not in signature.defaults:
            if not attribute.required:
                yield f"requires {name}"
        elif attribute.default_value.type:
            ours, theirs = signature.defaults[name], default_of(attribute)
            if ours is None and theirs in UNBOUNDED:
                continue
            if ours != (pytest.approx(theirs) if isinstance(theirs, float) else theirs):
                yield f"has {name}={ours!r}, not {theirs!r}"


def test_signatures_agree_with_the_schemas():
    faults = {
        f"{op}-{schema.since_version} {fault}"
        for op, version, schema in schemas_in_force()
        if (operator := find(op, version))
        for fault in disagreements(operator.signature, schema)
    }
    assert not faults, "\n".join(sorted(faults))


def test_the_indexes_are_current():
    for path, text in runpy.run_path(str(DOCS.parent / "tools" / "write_indexes.py"))["indexes"]():
        assert path.read_text() == text, "run: make index"


def test_the_list_in_the_docs_is_current():
    generator = runpy.run_path(str(DOCS / "list_operators.py"))
    page = (DOCS / "operators.md").read_text()
    assert page == generator["updated"](page), "run: make index"
