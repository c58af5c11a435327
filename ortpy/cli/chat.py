"""`ortpy chat`: a conversation with a language model."""

from __future__ import annotations

import re
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ortpy.cli.arguments import add_session_options, amount, count, positive_count, session_options
from ortpy.cli.terminal import printable, to_json
from ortpy.errors import Fail, InvalidArgument

if TYPE_CHECKING:
    from ortpy.generation.conversation import Conversation

# All that could steer a terminal: control characters but for line feeds and tabs.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path, help="with a model, tokenizer.json and a template")
    add("messages", metavar="MESSAGE", nargs="*", default=[], help="default: each line of stdin")
    add("--system", metavar="TEXT", help="a system message")
    add("--max-tokens", metavar="N", type=positive_count, default=1024, help="of each reply")
    add("--temperature", metavar="T", type=amount, default=0.0, help="default: 0, the likeliest")
    add("--top-k", metavar="N", type=count, default=0, help="sample from the N likeliest tokens")
    add("--top-p", metavar="P", type=amount, default=1.0, help="or from this much probability")
    add("--seed", metavar="N", type=count)
    add("--cache-dtype", choices=("float32", "float16"), help="default: float16 if quantised")
    add_session_options(parser)


def main(args: Namespace) -> int:
    try:
        from ortpy.generation.conversation import Conversation
    except ModuleNotFoundError as error:
        raise Fail(f"{error}: run `pip install jinja2 tokenizers`") from None
    conversation = Conversation(args.folder, session_options(args), args.cache_dtype)
    if args.system is not None:
        conversation.messages.append({"role": "system", "content": args.system})
    is_interactive = not args.messages and sys.stdin.isatty()
    for message in args.messages or _lines(is_interactive):
        try:
            _answer(conversation, message, args)
        except (KeyboardInterrupt, InvalidArgument) as error:
            if not is_interactive:
                raise
            print(f"[{printable(error) or 'stopped'}]", file=sys.stderr)
    return 0


def _lines(is_interactive: bool) -> Iterator[str]:
    while True:
        if is_interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError as error:
            raise Fail(f"the input is not text: {error}") from None
        if not line:
            return
        if message := line.removeprefix("\ufeff").strip():
            yield message


def _answer(conversation: Conversation, message: str, args: Namespace) -> None:
    sampling = {
        name: getattr(args, name)
        for name in ("max_tokens", "temperature", "top_k", "top_p", "seed")
    }
    started, arrivals, encoding = time.perf_counter(), [], sys.stdout.encoding or "utf-8"
    try:
        for text in conversation.reply(message, **sampling):
            arrivals.append(time.perf_counter())
            if not args.json:
                shown = CONTROLS.sub(lambda found: printable(found[0]), text)
                print(
                    shown.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True
                )
    finally:
        if not args.json:
            print(flush=True)
    first = arrivals[0] if arrivals else time.perf_counter()
    reading = conversation.read / (first - started)
    writing = (len(arrivals) - 1) / (arrivals[-1] - first) if len(arrivals) > 1 else None
    if args.json:
        record = {
            "reply": conversation.messages[-1]["content"],
            "prompt_tokens": conversation.read,
            "reused_tokens": conversation.reused,
            "reply_tokens": len(arrivals),
            "prompt_tokens_per_second": reading,
            "reply_tokens_per_second": writing,
        }
        print(to_json(record), flush=True)
        return
    read = f"read {conversation.read} tokens at {reading:.0f} tokens per second"
    wrote = f"wrote {len(arrivals)}" + (f" at {writing:.1f} tokens per second" if writing else "")
    print(f"[{read}, reused {conversation.reused}, {wrote}]", file=sys.stderr)
