"""Writing files so that none is ever seen half-written."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from ortpy.errors import Fail


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block succeeds."""
    with replacing_together(path) as (file,):
        yield file


@contextmanager
def replacing_together(*paths: str) -> Iterator[list[BinaryIO]]:
    """New files that take the places of all the paths, or of none.

    The first, which refers to the others, leaves first and arrives last. So even after a crash it
    never stands beside files of another version.
    """
    targets = [os.path.realpath(path) for path in paths]
    for path, target in zip(paths, targets, strict=True):
        if os.path.exists(target) and not os.path.isfile(target):
            raise Fail(f"cannot write '{path}': it is not a regular file")
    partials = [_beside(target, "partial") for target in targets]
    try:
        with ExitStack() as stack:
            files: list[BinaryIO] = [stack.enter_context(open(name, "xb")) for name in partials]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        _move_in(partials, targets)
    except OSError as error:
        names = " and ".join(f"'{path}'" for path in paths)
        raise Fail(f"cannot write {names}: {error.strerror}") from None
    finally:
        _remove(partials)


def _move_in(partials: list[str], targets: list[str]) -> None:
    old = [target for target in targets if len(targets) > 1 and os.path.exists(target)]
    set_aside = {target: _beside(target, "old") for target in old}
    moves = [*set_aside.items(), *zip(partials[::-1], targets[::-1], strict=True)]
    with ExitStack() as undo:
        for source, destination in moves:
            os.replace(source, destination)
            undo.callback(os.replace, destination, source)
        undo.pop_all()
    _remove(set_aside.values())


def _beside(target: str, suffix: str) -> str:
    return os.path.join(os.path.dirname(target), f".ortpy-{os.urandom(6).hex()}.{suffix}")


def _remove(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
