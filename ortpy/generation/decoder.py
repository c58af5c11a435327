"""Decoder: runs a language model over token ids, and keeps its caches."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ortpy.errors import InvalidArgument
from ortpy.generation.causality import is_causal
from ortpy.generation.folder import ModelFolder
from ortpy.generation.sampling import Sampler
from ortpy.generation.states import States
from ortpy.options import SessionOptions
from ortpy.runtime.constant import Array
from ortpy.runtime.roles import Role
from ortpy.runtime.settings import DECODER_KEY
from ortpy.session import InferenceSession

PIECE_LENGTH = 256  # tokens of a prompt in one call, which bounds the memory of its activations


class Decoder:
    """A language model, from its file or its folder. Any thread may start sequences.

    `cache_dtype` is "float32" or "float16"; by default, quantised models get a float16 cache.
    """

    __module__ = "ortpy"

    def __init__(
        self,
        path: str | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        *,
        cache_dtype: Any = None,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be a SessionOptions, not {sess_options!r}")
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"a decoder is a file or a folder, not a {type(path).__name__}")
        options = SessionOptions() if sess_options is None else sess_options.__copy__()
        options.add_session_config_entry(DECODER_KEY, _cache_type(cache_dtype))
        folder = ModelFolder(Path(path))
        self.stop_tokens, stated_context = folder.stop_tokens(), folder.context_length()
        self._session = InferenceSession(folder.model, options)
        facts = self._session._interface.metadata["decoder"]
        self._roles = [Role(*fields) for fields in facts["roles"]]
        self.vocabulary_size: int | None = facts["vocabulary"]
        limits = [limit for limit in (stated_context, facts["context"]) if limit is not None]
        self.context_length: int | None = min(limits, default=None)
        is_stepwise = facts["takes_one_token"] or (
            facts["is_merged"] and not is_causal(self._session, self._roles)
        )
        self._piece_length = 1 if is_stepwise else PIECE_LENGTH
        if facts["takes_one_token"] and not any(role.is_state for role in self._roles):
            raise InvalidArgument("Decoder cannot drive a model that takes one token and no past")

    def start(self) -> Sequence:
        """An empty sequence, with caches of its own."""
        return Sequence(self)

    def generate(
        self,
        tokens: Iterable[int],
        *,
        max_tokens: int | None = None,
        stop_tokens: Iterable[int] | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Yields the tokens that follow these, as `Sequence.generate` does for a new sequence."""
        return self.start().generate(
            tokens,
            max_tokens=max_tokens,
            stop_tokens=stop_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )


class Sequence:
    """Tokens, and what the model has cached of them. A call that fails leaves them as they were."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._lock = decoder, threading.Lock()
        self._tokens: list[int] = []
        # The states may lag behind the tokens. The next append catches up.
        self._states = States(decoder._session, decoder._roles)

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def tokens(self) -> list[int]:
        return list(self._tokens)

    def append(self, tokens: Iterable[int]) -> Array:
        """Adds tokens, and returns the float32 logits for the token after the last of them."""
        return self._extend(_token_ids(tokens, self._decoder.vocabulary_size))

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens."""
        with self._lock:
            if not 0 <= operator.index(length) <= len(self._tokens):
                raise InvalidArgument(f"cannot keep {length} of {len(self._tokens)} tokens")
            del self._tokens[length:]
            self._states.rewind(int(length))

    def generate(
        self,
        tokens: Iterable[int],
        *,
        max_tokens: int | None = None,
        stop_tokens: Iterable[int] | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Appends these tokens, then yields and appends those that follow.

        A stop token ends it, and is neither. By default they are the ones that the folder names.
        """
        prompt = _token_ids(tokens, self._decoder.vocabulary_size)
        if max_tokens is not None and operator.index(max_tokens) < 0:
            raise InvalidArgument(f"max_tokens must be 0 or more, not {max_tokens}")
        stops = self._decoder.stop_tokens if stop_tokens is None else stop_tokens
        sampler = Sampler(temperature, top_k, top_p, seed)
        return self._generate(prompt, max_tokens, set(map(operator.index, stops)), sampler)

    def _generate(
        self, prompt: list[int], limit: int | None, stops: set[int], sampler: Sampler
    ) -> Iterator[int]:
        logits = self._extend(prompt)
        for produced in count(1) if limit is None else range(1, limit + 1):
            if (token := sampler.choose(logits)) in stops:
                return
            with self._lock:
                self._check_room(1)
                self._tokens.append(token)
                length = len(self._tokens)
            yield token
            if len(self._tokens) != length or self._states.length == length:
                raise InvalidArgument("the sequence was changed while it was generating")
            if produced != limit:
                logits = self._extend([])

    def _check_room(self, added: int) -> None:
        context = self._decoder.context_length
        if context is not None and len(self._tokens) + added > context:
            raise InvalidArgument(
                f"the model's context is {context} tokens, and {len(self._tokens)} with {added} "
                "more do not fit: truncate the sequence, or start another"
            )

    def _extend(self, tokens: list[int]) -> Array:
        with self._lock:
            self._check_room(len(tokens))
            try:
                logits = self._run(self._tokens[self._states.length :] + tokens, len(tokens) > 1)
                self._tokens += tokens
            except BaseException:  # Ctrl-C too
                self._states.rewind(len(self._tokens))
                raise
        return logits

    def _run(self, tokens: list[int], is_prompt: bool) -> Array:
        """Both ends of a prompt are places that callers tend to go back to."""
        states = self._states
        piece = self._decoder._piece_length if states.indices else len(tokens)
        states.reserve(states.length + len(tokens))
        if is_prompt:
            states.checkpoint()
        for start in range(0, len(tokens), piece):
            logits = states.advance(
                tokens[start : start + piece], max(len(tokens) - start - piece, 0)
            )
        if is_prompt:
            states.checkpoint()
        return logits


def _cache_type(cache_dtype: Any) -> str:
    if cache_dtype is None:
        return "auto"
    for dtype in (np.float32, np.float16):
        if cache_dtype in (dtype, dtype.__name__):
            return dtype.__name__
    raise InvalidArgument(f"cache_dtype must be 'float32' or 'float16', not {cache_dtype!r}")


def _token_ids(tokens: Iterable[int], vocabulary: int | None) -> list[int]:
    try:
        if isinstance(tokens, str | bytes):
            raise TypeError("text needs a tokenizer")
        ids = list(map(operator.index, tokens))
    except TypeError as error:
        raise InvalidArgument(f"tokens must be a flat list of integers ({error})") from None
    if not ids:
        raise InvalidArgument("there must be at least one token")
    limit = vocabulary or 1 << 31
    if min(ids) < 0 or max(ids) >= limit:
        wrong = min(ids) if min(ids) < 0 else max(ids)
        raise InvalidArgument(f"token {wrong} is not in the vocabulary, 0 to {limit - 1}")
    return ids
