"""IOBinding: inputs and outputs that stay tied to the caller's memory from call to call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from ortpy._kernels import dtypes
from ortpy._kernels.runtime.core import Donated
from ortpy.api.values import (
    BoundRunFailed,
    InvalidValue,
    OrtValue,
    checked_shape,
    element_code,
    expect_cpu,
    type_text,
)
from ortpy.compiler.graph.tensors import PACKED_BITS
from ortpy.errors import Fail, InvalidArgument
from ortpy.runtime.constant import Array
from ortpy.runtime.interface import no_such_name

if TYPE_CHECKING:
    from ortpy.options import RunOptions
    from ortpy.session import InferenceSession


class IOBinding:
    """Made by `session.io_binding()`, for one thread at a time.

    Memory that is bound both as an input and as an output, such as a key and value cache, may be
    updated in place. Its contents are undefined after a call that fails.
    """

    __module__ = "ortpy"

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._input_names = dict.fromkeys(name for name, _ in session._interface.inputs)
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, Array | None] = {}  # None has the call allocate the output
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise InvalidValue(no_such_name("input", name, self._input_names))
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue._ortpy_value)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """The caller keeps the memory at `buffer_ptr` alive: nothing here can check it."""
        expect_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each call allocates the output anew."""
        expect_cpu(device_type)
        if buffer_ptr is None:
            self._bind_target(name, None)
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound to a pointer needs element_type and shape")
        else:
            self._bind_target(name, _array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if not ortvalue.numpy().flags.writeable:
            raise InvalidValue(f"output '{name}' cannot be bound to a read-only array")
        self._bind_target(name, ortvalue.numpy())

    def _bind_target(self, name: str, target: Array | None) -> None:
        if name not in self._session._output_indices:
            raise InvalidValue(no_such_name("output", name, self._session._output_indices))
        self._targets[name] = self._results[name] = target

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return [OrtValue(result) for result in self._results.values()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [deepcopy(result) for result in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Has no effect on a CPU."""

    def synchronize_outputs(self) -> None:
        """Has no effect on a CPU."""

    def _run(self, session: InferenceSession, run_options: RunOptions | None) -> None:
        if not self._targets:
            raise InvalidValue("no output is bound: call bind_output first")
        indices = session._indices_of(list(self._targets))
        targets = {name: target for name, target in self._targets.items() if target is not None}
        try:
            program, arguments = session._prepare(self._inputs)
            arguments = _donate(arguments, list(targets.values()))
            everything = session._execute(arguments, run_options, program)
        except Fail as error:
            kind = InvalidValue if isinstance(error, InvalidArgument) else BoundRunFailed
            raise kind(*error.args) from error.__cause__
        results = {name: everything[i] for name, i in zip(self._targets, indices, strict=True)}

        for name, result in results.items():
            if name in targets:
                _check_fit(name, result, targets[name])
                if _extent(result) == _extent(targets[name]):
                    results[name] = targets[name]
                    continue
            if isinstance(result, np.ndarray) and isinstance(result.base, Donated):
                results[name] = result.copy()  # another output is about to overwrite it
        for name, target in targets.items():
            if results[name] is not target:
                target[...] = results[name]
        self._results = results | targets


def _donate(arguments: list[Any], targets: list[Array]) -> list[Any]:
    """Lets kernels overwrite each argument that is an output's memory and no other argument's."""
    wanted = {_extent(target) for target in targets}
    arrays = {i: x for i, x in enumerate(arguments) if isinstance(x, np.ndarray)}
    is_plain = len(arrays) == len(arguments) and all(x.flags.c_contiguous for x in arrays.values())
    if not wanted or not is_plain:
        return arguments
    spans = sorted((_extent(array), index) for index, array in arrays.items() if array.size)
    reached = 0
    for position, ((begin, end), index) in enumerate(spans, 1):
        is_alone = reached <= begin and (position == len(spans) or end <= spans[position][0][0])
        array = arrays[index]
        if is_alone and (begin, end) in wanted and array.flags.carray and array.dtype != object:
            arguments[index] = Donated(array)
        reached = max(reached, end)
    return arguments


def _extent(array: Array) -> tuple[int, int]:
    begin = array.ctypes.data
    return begin, begin + array.nbytes


def _check_fit(name: str, result: Any, target: Array) -> None:
    shape = getattr(result, "shape", None)
    if shape != target.shape or result.dtype != target.dtype:
        raise InvalidValue(
            f"output '{name}' is {type_text(result)} of shape {list(shape or ())}, but is bound to "
            f"{type_text(target)} of shape {list(target.shape)}"
        )


def _array_at(pointer: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype, shape = dtypes.numpy_type(element_code(element_type)), checked_shape(shape)
    if dtype.hasobject:
        raise InvalidValue("strings cannot be bound by pointer")
    if element_code(element_type) in PACKED_BITS:
        raise InvalidValue(f"{dtype} is narrower than a byte, and cannot be bound by pointer")
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return np.empty(shape, dtype)
    if not 0 < pointer < (1 << 63) - size:
        raise InvalidValue(f"{pointer:#x} is not the address of {size:,} bytes")
    interface = {"data": (int(pointer), False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype).reshape(shape)
