"""Runs a model node by node, without folding or fusion, for the commands that look inside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ortpy._kernels.dtypes import FLOAT16
from ortpy._kernels.runtime.program import StepFailure
from ortpy.api.loader import settings_of, source_of
from ortpy.compiler.graph.ir import Node
from ortpy.compiler.graph.load import Model, ModelFile
from ortpy.compiler.lower import lower
from ortpy.compiler.model import read_model
from ortpy.compiler.passes.pipeline import optimise
from ortpy.compiler.passes.rewrite import rewrite
from ortpy.compiler.passes.simplify import expand
from ortpy.errors import Fail
from ortpy.options import SessionOptions
from ortpy.runtime.build import build
from ortpy.runtime.labels import Label, as_model_errors, explain
from ortpy.runtime.settings import Tuning
from ortpy.runtime.system import usable_memory


class Stepper:
    def __init__(self, model: Model, memory_limit: int) -> None:
        self.graph, self.defaults, self.memory_limit = model.graph, model.defaults, memory_limit
        expand.check(self.graph)
        rewrite(self.graph, expand.rules, refresh_facts=True)
        # What the model has in float16. Most of these are about to be widened to float32.
        outputs = (value for node in self.graph.walk() for value in node.outputs)
        self.float16_values = {value for value in outputs if value.dtype == FLOAT16 and value.name}
        optimise(self.graph, Tuning(simplify=False, fuse=False))
        # A step's label has its outputs' names, so unique names lead back to the node.
        self.nodes = {f"#{number}": node for number, node in enumerate(self.graph.walk())}
        for name, node in self.nodes.items():
            node.output.name = name
        self.program = build(lower(self.graph))

    def arguments(self, feeds: Mapping[str, Any]) -> list[Any]:
        defaults = {name: constant.array() for name, constant in self.defaults.items()}
        return [feeds.get(value.name, defaults.get(value.name)) for value in self.graph.inputs]

    def run(
        self, arguments: list[Any], threads: int, watch: Callable[[Node, list[Any]], None]
    ) -> tuple[Node, Fail] | None:
        """Calls `watch(node, outputs)` after each node. Returns the node that fails, if any."""

        def observe(label: Label, *details: Any) -> None:
            if node := self.nodes.get(label.outputs[0]):
                watch(node, details[-1])

        try:
            self.program.run(arguments, threads, None, self.memory_limit, observe)
        except StepFailure as failure:
            names = (label.outputs[0] for label, _ in failure.args[1])
            return next(self.nodes[name] for name in names if name in self.nodes), explain(failure)
        return None


@contextmanager
def open_stepper(path: str, options: SessionOptions) -> Iterator[Stepper]:
    with source_of(path, options) as source:
        with as_model_errors():
            model = read_model(ModelFile(source), settings_of(options))
            stepper = Stepper(model, options.memory_limit or usable_memory())
        yield stepper
