"""RE2's regular expressions: run by `google-re2` if it is installed, or rewritten for `re`."""

from __future__ import annotations

import functools
import itertools
import re
import sys
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from importlib.util import find_spec

from ortpy import errors

Ranges = list[tuple[int, int]]

# Each pair of characters is a range.
NAMED_CLASSES = {
    "d": "09",
    "s": "\t\n\f\r  ",
    "w": "09AZ__az",
    "word": "09AZ__az",
    "digit": "09",
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "lower": "az",
    "upper": "AZ",
    "xdigit": "09AFaf",
    "ascii": "\0\x7f",
    "blank": "\t\t  ",
    "cntrl": "\0\x1f\x7f\x7f",
    "space": "\t\r  ",
    "graph": "!~",
    "print": " ~",
    "punct": "!/:@[`{~",
}
ANCHORS = {r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)"}
ESCAPE = r"\\[pPx]\{[^}]*\}|\\[pP].|\\."
POSIX_CLASS = r"\[:\^?[a-z]+:\]"
CLASS_PIECE = re.compile(rf"{POSIX_CLASS}|{ESCAPE}|.", re.DOTALL)
PIECE = re.compile(
    rf"\\Q.*?(?:\\E|\Z)|{ESCAPE}|\[\^?\]?(?:{POSIX_CLASS}|\\.|[^\]\\])*+\]"
    r"|\(\?[imsU-]*[:)]|\(\?P?<\w+>|\(\??|\{,|.",
    re.DOTALL,
)


@functools.cache
def _categories() -> dict[str, Ranges]:
    found: dict[str, Ranges] = {"Any": [(0, sys.maxunicode)]}
    start = 0
    names = map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))
    for name, run in itertools.groupby(names):
        end = start + len(list(run))
        for key in (name, name[0]) if name != "Cn" else ():
            found.setdefault(key, []).append((start, end - 1))
        start = end
    return found


def _class_body(piece: str) -> str | None:
    """What stands between brackets for a named class such as \\d, \\p{Lu} or [:alpha:]."""
    if piece[:2] in (r"\p", r"\P"):
        name = piece[2:].strip("{^}")
        if name not in _categories():
            raise errors.NotImplemented(f"{piece}: Unicode's scripts need the package google-re2")
        ranges, negated = _categories()[name], (piece[1] == "P") != ("^" in piece)
    elif re.fullmatch(rf"\\[dswDSW]|{POSIX_CLASS}", piece):
        bounds = list(map(ord, NAMED_CLASSES[piece.strip("\\[:^]").lower()]))
        ranges = list(zip(bounds[::2], bounds[1::2], strict=True))
        negated = piece.isupper() or "^" in piece
    else:
        return None
    if negated:
        edges = [(0, -1), *ranges, (sys.maxunicode + 1, 0)]
        ranges = [(before[1] + 1, after[0] - 1) for before, after in itertools.pairwise(edges)]
    return "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges if low <= high)


def _character(piece: str) -> str:
    return rf"\U{int(piece[3:-1], 16):08x}" if piece.startswith(r"\x{") else piece


def _bracketed(piece: str) -> str:
    opening = "[^" if piece.startswith("[^") else "["
    parts = [
        _class_body(part) or (re.escape(part) if part in "[]&|~" else _character(part))
        for part in CLASS_PIECE.findall(piece[len(opening) : -1])
    ]
    return f"{opening}{''.join(parts)}]"


def _atom(piece: str, flags: frozenset[str]) -> str:
    if piece.startswith(r"\Q"):
        return "".join(_atom(re.escape(c), flags) for c in piece[2:].removesuffix(r"\E"))
    if piece in ("^", "$"):
        return f"(?m:{piece})" if "m" in flags else {"^": "^", "$": r"\Z"}[piece]
    if piece == ".":
        return "(?s:.)" if "s" in flags else "."
    if piece == "{,":
        return r"\{,"
    if body := _class_body(piece) if piece[0] == "\\" else None:
        text = f"[{body}]"
    elif piece[0] == "[" and len(piece) > 1:
        text = _bracketed(piece)
    else:
        text = ANCHORS.get(piece) or _character(piece)
    has_case = text.isalpha() or text.startswith(("[", r"\U"))
    return f"(?i:{text})" if "i" in flags and has_case else text


def _alternatives(pattern: str) -> list[str]:
    """Flags are applied to each atom, since RE2 lets them change anywhere."""
    alternatives, scopes = [""], [frozenset[str]()]
    for piece in PIECE.findall(pattern):
        if piece == "(?":
            raise re.error("RE2 has no such group")
        if piece[0] == "(":
            on, _, off = (piece[2:-1] if piece[-1] in ":)" else "").partition("-")
            flags = scopes[-1].union(on).difference(off)
            if piece[-1] == ")":
                scopes[-1] = flags
            else:
                scopes.append(flags)
                alternatives[-1] += "(?:"
        elif piece == ")" and len(scopes) > 1:
            scopes.pop()
            alternatives[-1] += ")"
        elif piece == "|" and len(scopes) == 1:
            alternatives.append("")
        else:
            alternatives[-1] += _atom(piece, scopes[-1])
    return alternatives


class Regex:
    def matches(self, text: str) -> bool:
        raise NotImplementedError

    def spans(self, text: str, shortest: int = 0) -> list[tuple[int, int]]:
        """Where the leftmost longest matches lie."""
        raise NotImplementedError

    def tokens(self, text: str, shortest: int) -> list[str]:
        return [text[start:end] for start, end in self.spans(text, shortest)]

    def split(self, text: str) -> list[str]:
        pieces, position = [], 0
        for start, end in self.spans(text):
            pieces.append(text[position:start])
            position = max(end, start + 1)
        return [*pieces, text[position:]]


class BacktrackingRegex(Regex):
    def __init__(self, pattern: str) -> None:
        alternatives = _alternatives(pattern)
        self.whole = re.compile("|".join(alternatives))
        self.alternatives = [re.compile(alternative) for alternative in alternatives]

    def matches(self, text: str) -> bool:
        return self.whole.fullmatch(text) is not None

    def spans(self, text: str, shortest: int = 0) -> list[tuple[int, int]]:
        """Only of the outermost alternatives does the longest count."""
        spans, position = [], 0
        while position <= len(text) and (match := self.whole.search(text, position)):
            start = match.start()
            end = max(m.end() for each in self.alternatives if (m := each.match(text, start)))
            if end - start >= shortest:
                spans.append((start, end))
            position = end if end - start >= max(shortest, 1) else start + 1
        return spans

    def tokens(self, text: str, shortest: int) -> list[str]:
        if len(self.alternatives) == 1 and shortest == 1:
            return list(filter(None, self.whole.findall(text)))
        return super().tokens(text, shortest)


class LinearRegex(Regex):
    """It works on UTF-8, as feeds may hold bytes that are not text."""

    def __init__(self, pattern: str) -> None:
        import re2

        options = re2.Options()
        options.longest_match = options.never_capture = True
        options.log_errors = False
        try:
            self.compiled = re2.compile(_utf8(pattern), options)
        except re2.error as error:
            raise re.error(error.args[0].decode(errors="replace")) from None

    def matches(self, text: str) -> bool:
        return self.compiled.fullmatch(_utf8(text)) is not None

    def spans(self, text: str, shortest: int = 0) -> list[tuple[int, int]]:
        data, spans, position = _utf8(text), [], 0
        # Where each character starts, and where the last one ends.
        offsets: Sequence[int] = range(len(data) + 1)
        if len(data) != len(text):
            offsets = list(itertools.accumulate(map(len, map(_utf8, text)), initial=0))
        while position <= len(text) and (match := self.compiled.search(data, offsets[position])):
            start, end = (bisect_left(offsets, offset) for offset in match.span())
            if end - start >= shortest:
                spans.append((start, end))
            position = end if end - start >= max(shortest, 1) else start + 1
        return spans


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _cannot_backtrack(pattern: str) -> bool:
    """True of single characters and classes, of which only the last repeats."""
    pieces = PIECE.findall(pattern)
    if pieces[-3:] in ([r"\w", "+", r"\b"], [r"\w", "*", r"\b"]):  # scikit-learn's words
        pieces.pop()
    if pieces[-1:] in (["+"], ["*"]):
        pieces.pop()
    return not any(piece[0] in "(|*+?{" or r"\p" in piece.lower() for piece in pieces)


def letters_of_words(pattern: str) -> str | None:
    """If the pattern is a run of one class of ASCII characters, those characters."""
    if not re.fullmatch(r"(\\[wd]|\[(\\[wd]|[\w' -])+\])\+", pattern, re.ASCII):
        return None
    return "".join(filter(compile_regex(pattern).matches, map(chr, range(128))))


def compile_regex(pattern: str) -> Regex:
    """`re` can take exponential time, but on the simplest patterns it is many times quicker."""
    is_linear = not _cannot_backtrack(pattern) and find_spec("re2") is not None
    try:
        return LinearRegex(pattern) if is_linear else BacktrackingRegex(pattern)
    except (re.error, LookupError, ValueError, OverflowError, RecursionError) as error:
        raise errors.InvalidGraph(f"{pattern!r} is not a regular expression: {error}") from None
