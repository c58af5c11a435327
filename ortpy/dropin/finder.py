"""Serves the modules and the distribution that libraries look for under onnxruntime's name."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import ortpy
from ortpy.dropin import omissions, real_package
from ortpy.dropin.names import MODULES, NATIVE_MODULES, ROOT


class Finder:
    """A meta path finder and loader. With `has_metadata`, a wheel describes the distribution."""

    def __init__(self, version: str, *, has_metadata: bool) -> None:
        self.version, self.has_metadata = version, has_metadata

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != ROOT and not name.startswith(f"{ROOT}."):
            return None
        if spec := real_package.find_spec(name):
            return spec
        if name in MODULES:
            loader: Any = self
            return ModuleSpec(name, loader, origin=ortpy.__file__, is_package=True)
        is_ours = getattr(sys.modules.get(name.rpartition(".")[0]), "__path__", None) == []
        # An import deserves a reason. A probe by importlib.util.find_spec must get None.
        if is_ours and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            # Given a `name`, `from onnxruntime import x` would drop this for a message of its own.
            raise ModuleNotFoundError(omissions.explain(name))
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Names are fetched on first use, so that the import costs no more than ortpy's own."""
        homes = MODULES[module.__name__]

        def fetch(name: str) -> Any:
            if name in homes:
                home, _, attribute = homes[name].partition(":")
                setattr(module, name, getattr(importlib.import_module(home), attribute or name))
                omissions.explain_absent_methods(attribute or name)
                return vars(module)[name]
            if module.__name__ in NATIVE_MODULES and (tool := real_package.native_tool(name)):
                return tool
            raise AttributeError(omissions.explain(f"{module.__name__}.{name}"))

        def names() -> list[str]:
            return sorted({*vars(module), *homes})

        public = [name for name in homes if name != "NotImplemented"]  # would hide Python's own
        vars(module).update(__getattr__=fetch, __dir__=names, __all__=public, __path__=[])
        if "InferenceSession" in homes:
            vars(module).update(get_version_string=lambda: self.version)
        if module.__name__ == ROOT:
            vars(module).setdefault("__file__", ortpy.__file__)
            vars(module).update(__version__=self.version)
        # As in onnxruntime, `capi` and its modules need no import of their own.
        for name in MODULES:
            if name.rpartition(".")[0] == module.__name__ and name.startswith(f"{ROOT}.capi"):
                importlib.import_module(name)

    def invalidate_caches(self) -> None:
        pass

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        if self.has_metadata or (getattr(context, "name", None) or ROOT).lower() != ROOT:
            return
        from importlib.metadata import Distribution
        from pathlib import Path

        metadata = f"Metadata-Version: 2.1\nName: {ROOT}\nVersion: {self.version}\n"

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                return {"METADATA": metadata, "top_level.txt": f"{ROOT}\n"}.get(filename)

            def locate_file(self, path: Any) -> Any:
                return Path(__file__).parent / path

        yield StandIn()
