"""A plan, its interface and its weights as JSON text and blobs of bytes, and back.

What JSON lacks is an object whose one key says what it is: `{"tuple": [1, 2]}`. Recipes, plans and
constants are numbered in the order in which their text ends, and a second mention is
`{"same": number}`. The text can name the kernels' classes and the runtime's records, and no other.
"""

from __future__ import annotations

import functools
import json
from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortpy._kernels.dtypes import code_of, numpy_type
from ortpy._kernels.runtime.core import Storage
from ortpy.runtime import interface, labels, plan
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.interface import Interface
from ortpy.runtime.kernel_index import PACKED, kernel_class
from ortpy.runtime.plan import NodeRecord, Plan, Recipe, Step
from ortpy.runtime.weights import WeightStore

ALIGNMENT = 64
RECORDS = {
    name: value
    for module in (interface, labels, plan)
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, tuple)
}

LowerAgain = Callable[[NodeRecord], Recipe]


class NotData(Exception):
    """The plan holds something that cannot be stored, such as a user's function."""


def encode(plan: Plan, interface: Interface, weights: WeightStore) -> tuple[bytes, list[Array]]:
    """The text refers to the blobs by offset, as if each began at the next aligned byte."""
    encoder = _Encoder(weights)
    return _dumps([encoder.value(plan), encoder.value(interface)]).encode(), encoder.blobs


def decode(
    text: bytes, blobs: Array, lower_again: LowerAgain
) -> tuple[Plan, Interface, WeightStore]:
    """Arrays and packed weights are views of `blobs`."""
    decoder = _Decoder(blobs, lower_again)
    plan, interface = json.loads(text, object_hook=decoder.object)
    return plan, interface, decoder.weights


def _dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


class _Encoder:
    def __init__(self, weights: WeightStore) -> None:
        self.weights = weights
        self.numbers: dict[int, int] = {}  # by the id of what the plan or the store keeps alive
        self.blobs: list[Array] = []
        self.blob_bytes = 0
        self.is_in_node = False

    def value(self, value: Any) -> Any:
        if isinstance(value, np.generic) and not isinstance(value, str):
            return {"scalar": [self.array(np.asarray(value))]}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, list):
            return list(map(self.value, value))
        if isinstance(value, tuple):
            return self.record(value) if hasattr(value, "_fields") else self.tagged("tuple", *value)
        if isinstance(value, dict):
            return self.tagged("dict", list(value), list(value.values()))
        if isinstance(value, np.ndarray):
            return self.array(value)
        if isinstance(value, Constant | Recipe | Plan):
            return self.shared(value)
        raise NotData(f"it holds a {type(value).__name__}")

    def tagged(self, tag: str, *fields: Any) -> dict[str, Any]:
        return {tag: list(map(self.value, fields))}

    def record(self, record: Any) -> dict[str, Any]:
        if RECORDS.get(name := type(record).__name__) is type(record):
            return self.tagged("record", name, *record)
        if self.is_in_node:  # an operator may call its methods; a kernel only reads its fields
            raise NotData(f"it holds a {name}")
        return self.tagged("fields", " ".join(record._fields), *record)

    def array(self, array: Array) -> dict[str, Any]:
        if array.dtype.kind in "OU":
            return self.tagged("strings", list(array.shape), array.ravel().tolist())
        data = np.asarray(array, order="C").reshape(-1).view(np.uint8)
        return {"array": [code_of(array.dtype), array.shape, *self.blob(data)]}

    def blob(self, data: Array) -> tuple[int, int]:
        offset = self.blob_bytes + -self.blob_bytes % ALIGNMENT
        self.blobs.append(data)
        self.blob_bytes = offset + data.size
        return offset, data.size

    def shared(self, part: Constant | Recipe | Plan) -> dict[str, Any]:
        packed = self.weights[part] if isinstance(part, Recipe) and part.name in PACKED else None
        if (number := self.numbers.get(id(packed or part))) is not None:
            return {"same": [number]}
        if isinstance(part, Constant):
            array = self.weights[part] if part in self.weights else part.array()
            encoded = self.tagged("constant", array)
        elif isinstance(part, Plan):
            encoded = self.plan(part)
        elif packed:
            place = self.blob(np.frombuffer(packed.storage, np.uint8))
            encoded = self.tagged("packed", part.name, packed.layout(), *place)
        elif part.node is not None:
            self.is_in_node = True
            encoded, self.is_in_node = self.tagged("node", part.node), False
        else:
            keywords = part.kwargs
            fields = list(part.args), list(keywords), list(keywords.values())
            encoded = self.tagged("recipe", part.name, *fields)
        self.numbers[id(packed or part)] = len(self.numbers)
        return encoded

    def plan(self, plan: Plan) -> dict[str, Any]:
        # Labels are most of the text and are seldom read, so they are a text within it.
        described = _dumps(self.value(list(plan.labels)))
        steps = list(map(list, plan.steps))
        numbers = plan.input_count, plan.results, plan.slot_count
        return self.tagged("plan", steps, described, plan.constants, *numbers)


class _Decoder:
    """Each `read_` method takes the fields of its tag, already decoded."""

    def __init__(self, blobs: Array, lower_again: LowerAgain | None) -> None:
        self.blobs, self.lower_again = blobs, lower_again
        self.weights = WeightStore()
        self.numbered: list[Any] = []

    def object(self, tagged: dict[str, list[Any]]) -> Any:
        ((tag, fields),) = tagged.items()
        return tuple(fields) if tag == "tuple" else getattr(self, f"read_{tag}")(*fields)

    def read_dict(self, keys: list[Any], values: list[Any]) -> dict[Any, Any]:
        return dict(zip(keys, values, strict=True))

    def read_record(self, name: str, *values: Any) -> Any:
        return RECORDS[name](*values)

    def read_fields(self, names: str, *values: Any) -> Any:
        return _record_with(names)(*values)

    def read_scalar(self, array: Array) -> Any:
        return array[()]

    def read_strings(self, shape: list[int], items: list[str]) -> Array:
        return np.array(items, object).reshape(shape)

    def read_array(self, dtype: int, shape: list[int], offset: int, size: int) -> Array:
        return self.blobs[offset : offset + size].view(numpy_type(dtype)).reshape(shape)

    def read_same(self, number: int) -> Any:
        return self.numbered[number]

    def read_constant(self, array: Array) -> Constant:
        self.weights[constant := Constant.of(array)] = array
        return self.number(constant)

    def read_packed(self, name: str, layout: Any, offset: int, size: int) -> Recipe:
        packed = (kind := kernel_class(name)).__new__(kind)
        packed.adopt(layout, Storage.over(self.blobs[offset : offset + size]))
        self.weights[recipe := Recipe(name, len(self.numbered))] = packed
        return self.number(recipe)

    def read_node(self, record: NodeRecord) -> Recipe:
        assert self.lower_again is not None
        return self.number(self.lower_again(record))

    def read_recipe(self, name: str, args: list[Any], keys: list[str], values: list[Any]) -> Recipe:
        recipe = (
            Recipe(name, *args, **self.read_dict(keys, values)) if keys else Recipe(name, *args)
        )
        return self.number(recipe)

    def read_plan(self, steps: list[Any], described: str, *rest: Any) -> Plan:
        return self.number(Plan(list(map(Step._make, steps)), _Labels(described), *rest))

    def number(self, part: Any) -> Any:
        self.numbered.append(part)
        return part


@functools.cache
def _record_with(names: str) -> Any:
    return namedtuple("Record", names)


class _Labels(Sequence[labels.Label]):
    """Decoded when an error or a profile first needs one."""

    def __init__(self, text: str) -> None:
        self.text = text

    @functools.cached_property
    def items(self) -> list[labels.Label]:
        return list(json.loads(self.text, object_hook=_Decoder(np.empty(0), None).object))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        return self.items[index]
