"""onnxruntime's descriptions of devices and of their memory. ortpy has the CPU alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from ortpy.api.values import InvalidValue, expect_cpu
from ortpy.options import Choice


class OrtAllocatorType(Choice):
    __module__ = "ortpy"
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(Choice):
    __module__ = "ortpy"
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtMemoryInfoDeviceType(Choice):
    __module__ = "ortpy"
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceMemoryType(Choice):
    __module__ = "ortpy"
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


def _expect_cpu_type(device_type: int) -> None:
    if device_type != OrtMemoryInfoDeviceType.CPU:
        raise InvalidValue(f"ortpy has only the device 'cpu', not one of type {device_type}")


@dataclass(frozen=True)
class OrtDevice:
    """Made by `OrtDevice.make("cpu", 0)`, or as `OrtDevice(OrtDevice.cpu(), memory_type, 0)`."""

    __module__ = "ortpy"

    _type: int = 0
    _memory_type: int = 0
    _id: int = 0

    def __post_init__(self) -> None:
        _expect_cpu_type(self._type)

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> Self:
        expect_cpu(ort_device_name)
        return cls(cls.cpu(), cls.default_memory(), device_id)

    @staticmethod
    def cpu() -> int:
        return int(OrtMemoryInfoDeviceType.CPU)

    @staticmethod
    def default_memory() -> int:
        return int(OrtDeviceMemoryType.DEFAULT)

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return self._type

    def device_vendor_id(self) -> int:
        return 0

    def device_mem_type(self) -> int:
        return self._memory_type


@dataclass(frozen=True)
class OrtMemoryInfo:
    """Names an allocator. Whichever is named, all of ortpy's sessions share one arena."""

    __module__ = "ortpy"

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0

    def __post_init__(self) -> None:
        expect_cpu(self.name)

    @classmethod
    def create_v2(
        cls,
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        memory_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> Self:
        _expect_cpu_type(device_type)
        return cls(name, allocator_type, device_id, OrtMemType.DEFAULT, memory_type, vendor_id)


class OrtArenaCfg:
    """Takes onnxruntime's settings of an arena, which have no effect."""

    __module__ = "ortpy"

    def __init__(self, *settings: int | dict[str, int]) -> None:
        pass


def create_and_register_allocator(info: OrtMemoryInfo, config: OrtArenaCfg | None) -> None:
    """Has no effect: sessions share one arena already."""


CPU_MEMORY = OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)
