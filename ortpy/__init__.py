"""A fast CPU inference runtime for ONNX models, with onnxruntime's Python API.

The public interface is the names in `__all__`, the module `backend`, and `NotImplemented`, which a
star import must not put in the place of Python's own. All else is internal.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

try:
    importlib.import_module("ortpy._kernels.runtime.core")
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("ortpy._kernels"):
        raise
    raise ImportError(
        f"Python found ortpy's source in {__path__[0]}, where its kernels are not built. Run "
        "`make build` in that checkout, or start Python elsewhere to use an installed ortpy."
    ) from None
except ImportError as error:  # for a wrong ORTPY_ISA, before the command's own handler is in place
    program = os.path.basename(sys.argv[0]).removesuffix(".exe")
    if program == "ortpy" or sys.orig_argv[1:3] == ["-m", "ortpy"]:
        raise SystemExit(f"ortpy: {error}") from None
    raise

from ortpy.api.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
)
from ortpy.errors import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    RuntimeException,
)
from ortpy.errors import NotImplemented as NotImplemented
from ortpy.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ortpy.runtime.log import set_default_logger_severity
from ortpy.session import InferenceSession
from ortpy.version import VERSION

if TYPE_CHECKING:
    from ortpy._kernels.seeds import set_seed
    from ortpy.api.binding import IOBinding
    from ortpy.api.cluster import map_dask
    from ortpy.api.devices import (
        OrtAllocatorType,
        OrtArenaCfg,
        OrtDevice,
        OrtDeviceMemoryType,
        OrtMemoryInfo,
        OrtMemoryInfoDeviceType,
        OrtMemType,
        create_and_register_allocator,
    )
    from ortpy.api.metadata import ModelMetadata, NodeArg
    from ortpy.api.values import OrtValue
    from ortpy.dropin import replace_onnxruntime
    from ortpy.generation.decoder import Decoder

__version__ = VERSION

__all__ = [
    "Decoder",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "create_and_register_allocator",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "map_dask",
    "preload_dlls",
    "replace_onnxruntime",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

# Imported on first use, to keep them out of every cold start.
_LAZY_MODULES = {
    "OrtAllocatorType": "ortpy.api.devices",
    "OrtArenaCfg": "ortpy.api.devices",
    "OrtDevice": "ortpy.api.devices",
    "OrtDeviceMemoryType": "ortpy.api.devices",
    "OrtMemType": "ortpy.api.devices",
    "OrtMemoryInfo": "ortpy.api.devices",
    "OrtMemoryInfoDeviceType": "ortpy.api.devices",
    "create_and_register_allocator": "ortpy.api.devices",
    "Decoder": "ortpy.generation.decoder",
    "IOBinding": "ortpy.api.binding",
    "ModelMetadata": "ortpy.api.metadata",
    "NodeArg": "ortpy.api.metadata",
    "OrtValue": "ortpy.api.values",
    "map_dask": "ortpy.api.cluster",
    "replace_onnxruntime": "ortpy.dropin",
    "set_seed": "ortpy._kernels.seeds",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'ortpy' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_MODULES})
