"""onnxruntime's process-wide functions. ortpy has one provider, the CPU, and no telemetry."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from ortpy._kernels.runtime.core import ISA
from ortpy.version import VERSION

CPU_PROVIDER = "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, dict[Any, Any]]]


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
