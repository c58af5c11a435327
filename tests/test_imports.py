"""Imports point one way. Those within functions count; those only for type checkers do not."""

from graphlib import TopologicalSorter
from itertools import combinations

import pytest

grimp = pytest.importorskip("grimp")

# No layer imports one before it. `api` holds the parts of a session, and so spans several.
LAYERS = [
    "cli",
    "dropin",
    "generation",
    "backend",
    "api.cluster",
    "session",
    "api.overrides",
    "api.loader",
    "options",
    "api.feeds",
    "compiler",
    "runtime",
    "errors",
    "_kernels",
]
COMPILER_LAYERS = ["export", "model", "decoder", "passes", "ops", "lower", "opdef", "graph"]


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("ortpy", exclude_type_checking_imports=True, cache_dir=None)


def imports_of(graph, importer, imported):
    def is_within(module, package):
        return f"{module}.".startswith(f"ortpy.{package}.")

    modules = [module for module in graph.modules if is_within(module, importer)]
    assert modules, f"there is no {importer}"
    return [
        f"{module} imports {other}"
        for module in modules
        for other in graph.find_modules_directly_imported_by(module)
        if is_within(other, imported)
    ]


@pytest.mark.parametrize("layers", [LAYERS, [f"compiler.{name}" for name in COMPILER_LAYERS]])
def test_no_layer_imports_a_higher_one(graph, layers):
    assert not [x for high, low in combinations(layers, 2) for x in imports_of(graph, low, high)]


@pytest.mark.parametrize("layer", ["compiler", "runtime"])
def test_the_engine_knows_nothing_of_the_api(graph, layer):
    assert not imports_of(graph, layer, "api")


def test_there_are_no_rings(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
