"""Messages go to the logger `ortpy`. `logging` is imported only once there is one to pass on."""

from __future__ import annotations

import sys

from ortpy._kernels.errors import printable

VERBOSE, INFO, WARNING, ERROR, FATAL = range(5)
UNSET = -1

_default_severity = UNSET


def set_default_logger_severity(severity: int) -> None:
    """0 verbose, 1 info, 2 warning, 3 error, 4 fatal: for sessions that set no level themselves."""
    global _default_severity
    if severity not in range(FATAL + 1):
        raise ValueError(f"the severity must be 0 (verbose) to 4 (fatal), not {severity!r}")
    _default_severity = severity


def log(severity: int, message: str, threshold: int = UNSET, logid: str = "") -> None:
    """A threshold, the session's or the default, overrides the logger's own level."""
    threshold = _default_severity if threshold == UNSET else threshold
    is_unheard = threshold == UNSET and severity < WARNING and "logging" not in sys.modules
    if severity < threshold or is_unheard:
        return
    import logging

    logger, level = logging.getLogger("ortpy"), logging.DEBUG + 10 * severity
    message = printable(f"[{logid}] {message}" if logid else message)
    if threshold == UNSET:
        logger.log(level, message)
    elif logger.hasHandlers():
        logger.handle(logger.makeRecord(logger.name, level, __file__, 0, message, (), None))
    else:
        print(f"ortpy: {message}", file=sys.stderr)
