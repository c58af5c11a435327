"""Writing files so that none is ever seen half-written."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from ortpy.errors import Fail


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block succeeds."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise Fail(f"cannot write '{path}': it is not a regular file")
    partial = os.path.join(os.path.dirname(target), f".ortpy-{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise Fail(f"cannot write '{path}': {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.unlink(partial)
