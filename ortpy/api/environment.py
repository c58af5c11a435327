"""onnxruntime's process-wide functions. ortpy has one provider, the CPU, and no telemetry."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any

from ortpy._kernels.runtime.core import ISA
from ortpy.runtime.system import threads_for
from ortpy.version import VERSION

CPU_PROVIDER = "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, dict[Any, Any]]]

_global_threads = 0


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """For later sessions that name no number of threads, or turn `use_per_session_threads` off."""
    global _global_threads
    _global_threads = max(operator.index(intra_op_num_threads), 0)


def thread_count(asked: int, *, is_per_session: bool) -> int:
    own = max(asked, 0) if is_per_session or not _global_threads else 0
    return threads_for(own or _global_threads)


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"ortpy {VERSION}, instruction set {ISA}"


def disable_telemetry_events() -> None:
    """Has no effect: ortpy never opens a connection."""


def enable_telemetry_events() -> None:
    """Has no effect: ortpy never opens a connection."""


def set_default_logger_verbosity(level: int) -> None:
    """Has no effect."""


def preload_dlls(*args: Any, **kwargs: Any) -> None:
    """Has no effect."""


def warn_of_other_providers(providers: Providers | None) -> None:
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name = provider[0] if isinstance(provider, tuple | list) else provider
        if name != CPU_PROVIDER:
            message = f"provider {name!r} is not available in ortpy; {CPU_PROVIDER} runs the model"
            warnings.warn(message, stacklevel=3)
