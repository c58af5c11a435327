"""Plan to Program: makes each step's kernel from its recipe and from the stored weights."""

from __future__ import annotations

from typing import Any

from ortpy._kernels.runtime.program import Program
from ortpy.runtime.constant import Constant
from ortpy.runtime.kernel_index import PACKED
from ortpy.runtime.labels import blame
from ortpy.runtime.plan import Plan, Recipe
from ortpy.runtime.weights import WeightStore, make


def build(plan: Plan, weights: WeightStore | None = None) -> Program:
    """`weights` must have loaded the plan's. Without them, they are loaded here."""
    if weights is None:
        (weights := WeightStore()).load(plan)
    return _Builder(weights).program(plan)


class _Builder:
    def __init__(self, weights: WeightStore) -> None:
        self.weights = weights
        self.made: dict[Recipe | Plan, Any] = {}  # kernels are immutable, so steps may share them

    def program(self, plan: Plan) -> Program:
        steps: list[Any] = []
        try:
            for recipe, inputs, outputs, released, fallback in plan.steps:
                if fallback is None:
                    kernel = self.resolve(recipe)
                else:
                    kernel = make(recipe, self.resolve)
                    kernel.fallback = self.program(fallback)
                steps.append((kernel, inputs, outputs, released))
        except Exception:
            with blame(plan.labels[len(steps)]):
                raise
        constants = [self.weights[constant] for constant in plan.constants]
        return Program(
            steps, plan.labels, constants, plan.input_count, plan.results, plan.slot_count
        )

    def resolve(self, part: Constant | Recipe | Plan) -> Any:
        if isinstance(part, Constant) or (isinstance(part, Recipe) and part.name in PACKED):
            return self.weights[part]
        if part not in self.made:
            made = self.program(part) if isinstance(part, Plan) else make(part, self.resolve)
            self.made[part] = made
        return self.made[part]
