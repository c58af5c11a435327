"""ortpy inspect"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from typing import Any

from ortpy.api.metadata import NodeArg
from ortpy.cli.terminal import byte_size, say, say_table, to_json
from ortpy.compiler.graph.load import open_model
from ortpy.compiler.graph.reader import read_opsets
from ortpy.compiler.interface import read_metadata, read_type
from ortpy.compiler.passes.simplify.expand import unsupported_nodes
from ortpy.errors import Fail
from ortpy.runtime.labels import as_model_errors
from ortpy.session import InferenceSession

MAX_TEXT = 80


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx file")


def main(args: Namespace) -> int:
    with as_model_errors():
        report = _survey(args.model)
    try:
        InferenceSession(args.model)
        report |= {"can_run": True, "problem": None}
    except Fail as error:
        report |= {"can_run": False, "problem": str(error)}
    if args.json:
        print(to_json(report))
    else:
        _show(report)
    return 0 if report["can_run"] else 1


def _survey(path: str) -> dict[str, Any]:
    with open_model(path) as file:
        proto, graph = file.proto, file.read().graph
        nodes, stored = list(graph.walk()), {tensor.name for tensor in proto.graph.initializer}
        constants = {x.constant for node in nodes for x in node.inputs if x and x.constant}
        return {
            "path": path,
            "bytes": file.store.size + sum(store.size for store in file.external.files.values()),
            "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
            "ir_version": proto.ir_version,
            "opsets": {d or "ai.onnx": v for d, v in read_opsets(proto.opset_import).items()},
            "parameters": sum(constant.size for constant in constants),
            "metadata": read_metadata(proto)["custom_metadata_map"],
            "inputs": [_described(info) for info in proto.graph.input if info.name not in stored],
            "outputs": [_described(info) for info in proto.graph.output],
            "operators": dict(Counter(node.op for node in nodes).most_common()),
            "unsupported": [node.op for node in unsupported_nodes(graph)],
        }


def _described(info: Any) -> dict[str, Any]:
    entry = NodeArg(info.name, read_type(info.type))
    shape = None if entry._type.shape is None else entry.shape
    return {"name": entry.name, "type": entry.type, "shape": shape}


def _show(report: dict[str, Any]) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())
    facts = {
        "Model": report["path"],
        "Size": f"{byte_size(report['bytes'])}, {report['parameters']:,} parameters",
        "Producer": report["producer"] or "not stated",
        "Opsets": f"{opsets} (IR version {report['ir_version']})",
    }
    metadata = [(key, text[:MAX_TEXT]) for key, text in report["metadata"].items()]
    say_table([*facts.items(), *metadata])
    for title in ("Input", "Output"):
        say("")
        rows = [(x["name"], x["type"], _shape(x["shape"])) for x in report[f"{title.lower()}s"]]
        say_table(rows, (title, "Type", "Shape"))
    say("")
    missing = dict.fromkeys(report["unsupported"], "not supported")
    rows = [(op, count, missing.get(op, "")) for op, count in report["operators"].items()]
    say_table(rows, ("Operator", "Nodes", ""))
    say("", *(report["problem"] or "ortpy can run this model.").split("\n"))


def _shape(shape: list[Any] | None) -> str:
    if shape is None:
        return ""
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
