"""What a session tells of its model: inputs, outputs and the model's own description."""

from __future__ import annotations

from typing import Any

from ortpy.runtime.interface import DeclaredDim, ValueType


class NodeArg:
    """An input or an output of a model."""

    __module__ = "ortpy"
    __slots__ = ("_type", "name")

    def __init__(self, name: str, value_type: ValueType) -> None:
        self.name, self._type = name, value_type

    @property
    def type(self) -> str:
        """Such as `tensor(float)` or `seq(map(int64,tensor(float)))`."""
        return str(self._type)

    @property
    def shape(self) -> list[DeclaredDim]:
        """Numbers, names, and None for a free size without a name. Empty if the rank is unknown."""
        described = self._type.content if self._type.kind == "optional" else self._type
        return list(described.shape or ()) if described else []

    def __repr__(self) -> str:
        return f"NodeArg(name='{self.name}', type='{self.type}', shape={self.shape})"


class ModelMetadata:
    """The model's description of itself."""

    __module__ = "ortpy"

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]

    def __init__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
