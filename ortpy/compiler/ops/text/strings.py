"""Operators on strings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortpy._kernels.dtypes import BOOL, FLOAT32, INT64, STRING
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import broadcast, same_rank
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, composite, operator
from ortpy.compiler.opdef.signature import Floats, Ints, Strings
from ortpy.compiler.ops.text.regex import compile_regex, letters_of_words
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe

START_MARK, END_MARK = "\x02", "\x03"


def _strings(x: Array) -> list[str]:
    if getattr(x, "dtype", None) != np.dtype(object):
        raise InvalidArgument("the input must be a tensor of strings")
    strings: list[str] = x.ravel().tolist()
    return strings


def _padded(rows: list[list[str]], shape: Sequence[int], padding: str) -> Array:
    width = max(map(len, rows), default=0)
    flat: list[str] = []
    for row in rows:
        flat += row
        flat += [padding] * (width - len(row))
    return np.fromiter(flat, object, len(flat)).reshape(*shape, width)


def _split_up(node: Node) -> list[Fact]:
    shape = node.inputs[0].shape
    return [Fact(STRING, None if shape is None else [*shape, None]), Fact(INT64, shape)]


def _by_character(change: Callable[[str], str]) -> Callable[[str], str]:
    """Unicode's simple case mapping: each character becomes one, whatever its neighbours."""

    def changed(character: str) -> str:
        result = change(character)
        return result if len(result) == 1 else character

    return lambda text: change(text) if text.isascii() else "".join(map(changed, text))


CASE_CHANGES = {"NONE": str, "LOWER": _by_character(str.lower), "UPPER": _by_character(str.upper)}


@operator(facts=same_rank)
def string_normalizer(
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    stopwords: Strings = (),
    locale: str = "",
) -> Recipe:
    if case_change_action not in CASE_CHANGES:
        raise InvalidGraph(f"{case_change_action!r} is not a case_change_action")
    change = CASE_CHANGES[case_change_action]
    fold = CASE_CHANGES["NONE" if is_case_sensitive else "LOWER"]
    stops = frozenset(map(fold, stopwords))

    def normalise(x: Array) -> Array:
        words = _strings(x)
        if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
            raise InvalidArgument(f"the input must have shape [C] or [1, C], not {list(x.shape)}")
        if stops and words:
            words = [word for word in words if fold(word) not in stops] or [""]
        return np.fromiter(map(change, words), object, len(words)).reshape(
            *x.shape[:-1], len(words)
        )

    return kernels.NumpyKernel(normalise)


@operator(facts=broadcast)
def string_concat(x: Value, y: Value) -> Recipe:
    def join(x: Array, y: Array) -> Array:
        if x.dtype != object or y.dtype != object:
            raise InvalidArgument("both inputs must be tensors of strings")
        return np.asarray(x + y, object)

    return kernels.NumpyKernel(join)


@operator(facts=_split_up)
def string_split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> Recipe:
    return kernels.StringSplit(delimiter, maxsplit)


@operator(facts=lambda node: Fact(BOOL, node.inputs[0].shape))
def regex_full_match(x: Value, *, pattern: str = "") -> Recipe:
    matches = compile_regex(pattern).matches
    return kernels.NumpyKernel(
        lambda x: np.fromiter(map(matches, _strings(x)), bool, x.size).reshape(x.shape)
    )


@operator(domain=MICROSOFT, facts=_split_up)
def tokenizer(
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Strings = (),
    tokenexp: str = "",
) -> Recipe:
    if mincharnum < 1 or not (separators or tokenexp):
        raise InvalidGraph("a Tokenizer needs a positive mincharnum, and separators or tokenexp")
    if not (mark or separators) and (letters := letters_of_words(tokenexp)):
        return kernels.SplitIntoWords(letters, mincharnum, pad_value)
    by_character = separators == ("",) if separators else tokenexp == "."
    expressions = [compile_regex(pattern) for pattern in separators or (tokenexp,)]

    def tokens_of(text: str) -> list[str]:
        if by_character:
            return list(text)
        if not separators:
            return expressions[0].tokens(text, mincharnum)
        tokens = [text]
        for separator in expressions:
            tokens = [t for part in tokens for t in separator.split(part) if len(t) >= mincharnum]
        return tokens

    def tokenise(x: Array) -> Array:
        rows = list(map(tokens_of, _strings(x)))
        if mark and any(rows):
            rows = [[START_MARK, *row, END_MARK] for row in rows]
        return _padded(rows, x.shape, pad_value)

    return kernels.NumpyKernel(tokenise)


def _counted(node: Node) -> Fact:
    shape = node.inputs[0].shape
    return Fact(FLOAT32, None if shape is None else [*shape[:-1], node.attrs["width"]])


@operator(domain=INTERNAL, facts=_counted)
def count_ngrams(x: Value, *, kernel: Recipe, width: int) -> Recipe:
    return kernel


@composite()
def tf_idf_vectorizer(
    g: Builder,
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_strings: Strings = (),
    pool_int64s: Ints = (),
    weights: Floats = (),
) -> Value:
    if mode not in ("TF", "IDF", "TFIDF") or max_skip_count < 0:
        raise InvalidGraph(f"mode {mode!r} with max_skip_count {max_skip_count} is not valid")
    pool = pool_strings or pool_int64s
    ngrams: list[tuple[Any, ...]] = []
    ends = (*ngram_counts[1:], len(pool))
    for n, (start, end) in enumerate(zip(ngram_counts, ends, strict=False), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % n:
            raise InvalidGraph(f"ngram_counts does not divide the pool into whole {n}-grams")
        ngrams += [pool[at : at + n] for at in range(start, end, n)]
    if not 0 < len(ngrams) <= len(ngram_indexes) or len(weights) not in (0, len(ngram_indexes)):
        raise InvalidGraph(f"ngram_indexes and weights must describe all {len(ngrams)} n-grams")
    columns = {
        ngram: column
        for ngram, column in zip(ngrams, ngram_indexes, strict=False)
        if min_gram_length <= len(ngram) <= max_gram_length
    }
    width = max(ngram_indexes) + 1
    kernel = kernels.NgramCounter(columns, width, max_skip_count, bool(pool_strings))
    y = g.op("ortpy.CountNgrams", x, kernel=kernel, width=width)
    if mode == "IDF":
        y = g.Min(y, 1.0)
    if mode == "TF" or not weights:
        return y
    column_weights = np.zeros(width, np.float32)
    column_weights[list(ngram_indexes)] = weights
    return g.Mul(y, column_weights)
