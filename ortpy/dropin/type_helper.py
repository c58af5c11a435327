"""onnxruntime.transformers.io_binding_helper.TypeHelper: converts between names of types."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from ortpy._kernels import dtypes
from ortpy.api.metadata import NodeArg
from ortpy.runtime.interface import element_name
from ortpy.session import InferenceSession


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        for code in range(1, dtypes.FLOAT6E3M2 + 1):
            if ort_type == f"tensor({element_name(code)})":
                return code
        raise ValueError(f"{ort_type} is not a tensor type")

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return dtypes.numpy_type(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        torch, name = importlib.import_module("torch"), np.dtype(numpy_type).name
        if not isinstance(getattr(torch, name, None), torch.dtype):
            raise ValueError(f"torch has no type {name}")
        return getattr(torch, name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        try:
            return np.dtype(str(torch_type).removeprefix("torch.")).type
        except TypeError:
            raise ValueError(f"numpy has no type for {torch_type}") from None

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {x.name: TypeHelper.ort_type_to_onnx_type(x.type) for x in _all(ort_session)}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {x.name: TypeHelper.ort_type_to_numpy_type(x.type) for x in _all(ort_session)}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {x.name: TypeHelper.ort_type_to_torch_type(x.type) for x in _all(ort_session)}


def _all(session: InferenceSession) -> list[NodeArg]:
    return session.get_inputs() + session.get_outputs()


def _type_of(candidates: list[NodeArg], name: str) -> str:
    for candidate in candidates:
        if candidate.name == name:
            return candidate.type
    raise ValueError(f"'{name}' is not among {[candidate.name for candidate in candidates]}")
