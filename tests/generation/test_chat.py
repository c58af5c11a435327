"""`ortpy chat`, on a model whose next word depends on the last one."""

import io
import json

import numpy as np
import onnx
import pytest
from support import build, f32, i64
from tokenizers import Tokenizer, models, pre_tokenizers

from ortpy.cli import main

WORDS = ["?", "user", "assistant", "one", "two", "\x1b[2J", "end"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% generation %}{{ m.content }}{% endgeneration %} "
    "{{ eos_token }} {% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
)


@pytest.fixture
def folder(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"eos_token": {"content": "end"}, "chat_template": TEMPLATE}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    table = f32(np.roll(np.eye(len(WORDS)), 1, 1))
    feeds = {"input_ids": i64([[0]])}
    model = build(
        "logits = Gather(table, input_ids)", feeds, ["logits"], {"table": table}, dynamic=True
    )
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path


def test_a_reply_is_streamed_as_harmless_text(folder, capsys):
    assert main(["chat", str(folder), "one"]) == 0
    output = capsys.readouterr()
    assert output.out == "one two \\x1b[2J\n"
    assert "tokens per second" in output.err


def test_each_line_is_a_turn_that_reuses_the_cache(folder, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffone two\r\n\r\ntwo\r\n"))
    assert main(["chat", str(folder), "--json", "--max-tokens", "2"]) == 0
    turns = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    counts = [(turn["reply"], turn["reused_tokens"], turn["prompt_tokens"]) for turn in turns]
    assert counts == [("one two", 0, 5), ("one two", 7, 5)]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("chat_template.jinja", "{{ messages.__class__.__mro__ }}", "unsafe"),
        ("chat_template.jinja", "{{ raise_exception('no users') }}", "no users"),
        ("chat_template.jinja", "{% for %}", "not valid Jinja"),
        ("tokenizer_config.json", "{}", "no chat template"),
        ("tokenizer_config.json", "{", "cannot be read as JSON"),
        ("tokenizer.json", "[]", "not a tokenizer"),
    ],
)
def test_a_faulty_folder(folder, capsys, name, contents, message):
    (folder / name).write_text(contents, encoding="utf-8")
    assert main(["chat", str(folder), "one"]) == 1
    assert message in capsys.readouterr().err
