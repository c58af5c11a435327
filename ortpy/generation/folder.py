"""Finds a language model in a folder, and reads the settings that exporters save beside it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ortpy.errors import InvalidArgument, NoSuchFile

USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx")
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")


class ModelFolder:
    """From a model's file or its folder. On the Hugging Face Hub, models lie one level down."""

    def __init__(self, path: Path) -> None:
        self.root = path if path.is_dir() else path.parent
        if self.root.name == "onnx" and not any(self.root.glob("*config.json")):
            self.root = self.root.parent
        self._genai = self.section(self.settings("genai_config.json"), "model")
        self.model = self._find_model(path) if path.is_dir() else path

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's contents, or nothing if there is no such file."""
        path = self.root / name
        try:
            contents = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, RecursionError) as error:
            raise InvalidArgument(f"{str(path)!r} cannot be read as JSON: {error}") from None
        if not isinstance(contents, dict):
            raise InvalidArgument(f"{str(path)!r} must hold a JSON object")
        return contents

    @staticmethod
    def section(settings: dict[str, Any], key: str) -> dict[str, Any]:
        return found if isinstance(found := settings.get(key), dict) else {}

    def _find_model(self, folder: Path) -> Path:
        if isinstance(name := self.section(self._genai, "decoder").get("filename"), str):
            return self.root / name
        found = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
        for path in found:
            if path.name in USUAL_NAMES or len(found) == 1:
                return path
        if not found:
            raise NoSuchFile(f"the folder {str(folder)!r} has no .onnx file")
        names = [str(path.relative_to(folder)) for path in found]
        raise InvalidArgument(f"the folder {str(folder)!r} has several models: name one of {names}")

    def _config(self) -> dict[str, Any]:
        config = self.settings("config.json")
        return config | self.section(config, "text_config")

    def context_length(self) -> int | None:
        lengths = [self._genai.get("context_length"), *map(self._config().get, CONTEXT_KEYS)]
        return next((n for n in lengths if isinstance(n, int) and n > 0), None)

    def stop_tokens(self) -> tuple[int, ...]:
        for settings in (self._genai, self.settings("generation_config.json"), self._config()):
            if (given := settings.get("eos_token_id")) is not None:
                tokens = given if isinstance(given, list) else [given]
                return tuple(token for token in tokens if isinstance(token, int))
        return ()
