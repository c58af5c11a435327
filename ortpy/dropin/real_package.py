"""Passes onnxruntime's offline tools through from the real package, where that is installed too.

They are Python that edits model files. The sessions that they make, to calibrate say, are ortpy's.
"""

from __future__ import annotations

import functools
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

PASSED_THROUGH = tuple(
    f"onnxruntime.{name}" for name in ("datasets", "quantization", "tools", "transformers")
)
# What those packages call in onnxruntime's extension module.
NATIVE_TOOLS = ("quantize_", "get_all_operator_schema", "get_shape_inference_function")


def folder() -> str | None:
    candidates = (
        os.path.join(entry, "onnxruntime") for entry in sys.path if isinstance(entry, str)
    )
    return next((path for path in candidates if os.path.isdir(os.path.join(path, "capi"))), None)


def find_spec(name: str) -> ModuleSpec | None:
    real = folder() if name in PASSED_THROUGH else None
    return PathFinder.find_spec(name, [real]) if real else None


def native_tool(name: str) -> Any:
    """None if there is no such tool, or no real package."""
    real = folder() if name.startswith(NATIVE_TOOLS) else None
    return getattr(_extension(real), name, None) if real else None


@functools.cache
def _extension(real: str) -> Any:
    """Under a parent of its own, so that it takes the place of none of ortpy's modules."""
    from importlib.util import module_from_spec

    name = "_real_onnxruntime.onnxruntime_pybind11_state"
    if (spec := PathFinder.find_spec(name, [os.path.join(real, "capi")])) is None:
        return None
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ortpy's users were promised none
    module = module_from_spec(spec)
    assert spec.loader is not None
    spec.loader.exec_module(module)
    return module
