"""Everything that exists only to answer to the name onnxruntime.

There are three ways in, and all install one Finder: a call of `replace_onnxruntime`; `ortpy exec`,
whose child processes import `path/onnxruntime.py`; and the wheel that `ortpy stand-in` writes.
"""

from __future__ import annotations

import sys

from ortpy.dropin.finder import Finder
from ortpy.errors import RuntimeException

API_VERSION = "1.32.0"  # the onnxruntime whose API ortpy follows; libraries compare it with theirs


def replace_onnxruntime() -> None:
    """Makes `import onnxruntime` give ortpy in this process, whether or not that is installed."""
    if any(isinstance(finder, Finder) for finder in sys.meta_path):
        return
    if "onnxruntime" in sys.modules:
        raise RuntimeException(
            "replace_onnxruntime() comes too late: onnxruntime is already imported. Call it before "
            "importing any library that uses onnxruntime, or start the program with `ortpy exec`."
        )
    sys.meta_path.insert(0, Finder(API_VERSION, has_metadata=False))


def take_over(installed_version: str | None = None) -> None:
    """Fills the module named onnxruntime that is being imported, and serves its submodules.

    Wheels that earlier releases wrote call this, so it must stay as it is.
    """
    finder = Finder(installed_version or API_VERSION, has_metadata=installed_version is not None)
    sys.meta_path.insert(0, finder)
    finder.exec_module(sys.modules["onnxruntime"])
