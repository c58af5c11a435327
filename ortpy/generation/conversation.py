"""A conversation with a language model, through its folder's tokenizer and chat template."""

from __future__ import annotations

import json
from collections.abc import Iterator
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from ortpy.errors import InvalidArgument, NoSuchFile
from ortpy.generation.decoder import Decoder
from ortpy.generation.folder import ModelFolder
from ortpy.options import SessionOptions


class Conversation:
    """Each turn runs only the tokens that differ from those in the cache."""

    def __init__(self, path: Path, options: SessionOptions, cache_dtype: str | None) -> None:
        if not path.exists():
            raise NoSuchFile(f"there is no file or folder {str(path)!r}")
        folder = ModelFolder(path)
        config = folder.settings("special_tokens_map.json") | folder.settings(
            "tokenizer_config.json"
        )
        self.tokenizer, self.template = _tokenizer(folder), _template(folder, config)
        self.special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        decoder = Decoder(path, options, cache_dtype=cache_dtype)
        end = self.tokenizer.token_to_id(str(self.special_tokens.get("eos_token")))
        self.stop_tokens = [*decoder.stop_tokens, *([] if end is None else [end])]
        self.sequence = decoder.start()
        self.messages: list[dict[str, str]] = []
        self.read = self.reused = 0  # of the last prompt's tokens

    def reply(self, message: str, **sampling: Any) -> Iterator[str]:
        """Yields the text of each token. A reply that is cut short is kept as far as it got."""
        messages = [*self.messages, {"role": "user", "content": message}]
        prompt = self._encode(messages)
        # The last token always runs, for its logits.
        pairs = zip(self.sequence.tokens, prompt[:-1], strict=False)
        self.reused = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        self.read = len(prompt) - self.reused
        self.sequence.truncate(self.reused)
        stream, pieces = DecodeStream(skip_special_tokens=True), []
        tokens = self.sequence.generate(
            prompt[self.reused :], stop_tokens=self.stop_tokens, **sampling
        )
        try:
            for token in tokens:
                pieces.append(stream.step(self.tokenizer, token) or "")
                yield pieces[-1]
        finally:
            if len(self.sequence) >= len(prompt):
                self.messages = [*messages, {"role": "assistant", "content": "".join(pieces)}]

    def _encode(self, messages: list[dict[str, str]]) -> list[int]:
        try:
            text = self.template.render(
                self.special_tokens, messages=messages, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidArgument(f"the chat template failed: {error}") from None
        valid = text.encode(errors="replace").decode()
        return list(self.tokenizer.encode(valid, add_special_tokens=False).ids)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{str(path)!r} is not UTF-8 text: {error}") from None


def _tokenizer(folder: ModelFolder) -> Tokenizer:
    text = _read_text(path := folder.root / "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library has no class of its own
        raise InvalidArgument(f"{str(path)!r} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class _Generation(Extension):
    """`{% generation %}` marks text for training, and has no effect on what is written."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _template(folder: ModelFolder, config: dict[str, Any]) -> Template:
    """In the dialect of transformers, which is what the templates are written for."""
    source = (config | folder.settings("chat_template.json")).get("chat_template")
    if (path := folder.root / "chat_template.jinja").exists():
        source = _read_text(path)
    if isinstance(source, list):
        named = {x.get("name"): x.get("template") for x in source if isinstance(x, dict)}
        source = named.get("default")
    if not isinstance(source, str):
        raise InvalidArgument(
            f"{str(folder.root)!r} has no chat template, in chat_template.jinja or "
            "tokenizer_config.json"
        )
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except TemplateError as error:
        raise InvalidArgument(f"the chat template is not valid Jinja: {error}") from None
