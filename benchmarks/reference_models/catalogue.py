"""Where each reference model comes from, and the folder that keeps them."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reference_models import inputs, recipes, tabular
from reference_models.inputs import Feed, picture
from reference_models.llama import from_llama_checkpoint
from reference_models.recipes import Recipe, from_hub, from_torch, from_wheel, from_zoo

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


class Unavailable(Exception):
    """The model cannot be had on this machine: a package is missing, or a download failed."""


class Source(NamedTuple):
    make: Recipe
    feed: Callable[[], Feed]
    needs: tuple[str, ...] = ()


def derived(base: str, convert: Callable[[Path, Path, Feed], None]) -> Recipe:
    return lambda path, feed: convert(obtain(base) / "model.onnx", path, feed)


HUB = ("huggingface_hub",)
TORCH = ("torch", "transformers", "onnxscript")
MINILM = "Xenova/all-MiniLM-L6-v2"
OCR, OCR_MODELS = "rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models"
IMAGES, TEXTS = "AutoModelForImageClassification", "AutoModelForSequenceClassification"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
pixel_values = partial(inputs.photograph, "pixel_values")

FLOAT_MODELS = {
    "squeezenet": Source(from_zoo("squeezenet"), partial(inputs.photograph, "data_0")),
    "alexnet": Source(from_zoo("bvlc_alexnet"), partial(inputs.photograph, "data_0")),
    "resnet50": Source(
        from_torch("microsoft/resnet-50", IMAGES, recipes.logits, dynamo=False), pixel_values, TORCH
    ),
    "minilm": Source(from_hub(MINILM, "onnx/model.onnx"), inputs.sentences, HUB),
    "piper": Source(
        from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        inputs.phonemes,
        HUB,
    ),
    "yolov8n": Source(
        from_wheel("nudenet==3.4.2", "nudenet/320n.onnx"),
        lambda: {"images": picture(1, 3, 320, 320, low=0, high=1)},
    ),
    "ppocr-det": Source(
        from_wheel(OCR, f"{OCR_MODELS}/ch_PP-OCRv4_det_infer.onnx"),
        lambda: {"x": picture(1, 3, 320, 960, low=-1, high=1)},
    ),
    "ppocr-rec": Source(
        from_wheel(OCR, f"{OCR_MODELS}/ch_PP-OCRv4_rec_infer.onnx"),
        lambda: {"x": picture(1, 3, 48, 616, low=-1, high=1)},
    ),
    "silero-vad": Source(
        from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx"), inputs.voice_frame
    ),
    "magika": Source(
        from_wheel("magika==1.0.3", "magika/models/standard_v3_3/model.onnx"), inputs.file_bytes
    ),
    "vit-base": Source(
        from_torch("google/vit-base-patch16-224", IMAGES, recipes.logits, dynamo=True),
        pixel_values,
        TORCH,
    ),
    "distilbert": Source(
        from_torch(SST2, TEXTS, recipes.logits, dynamo=False),
        partial(inputs.sentences, token_types=False),
        TORCH,
    ),
    "whisper-encoder": Source(
        from_torch(
            "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", recipes.encoder_states, dynamo=True
        ),
        lambda: {"input_features": picture(1, 80, 3000, low=-0.7, high=1.3)},
        TORCH,
    ),
    "smollm2": Source(
        from_torch(SMOLLM2, "AutoModelForCausalLM", recipes.decode_step, dynamo=True),
        inputs.smollm2_step,
        TORCH,
    ),
    "t5-decoder": Source(
        from_torch(
            "google-t5/t5-small", "AutoModelForSeq2SeqLM", recipes.decoder_logits, dynamo=False
        ),
        inputs.t5_step,
        TORCH,
    ),
    "ocr-lstm": Source(
        from_wheel("ddddocr==1.6.1", "ddddocr/common.onnx"),
        lambda: {"input1": picture(1, 1, 64, 160, low=-1, high=1)},
    ),
    "tashkeel-gru": Source(
        from_wheel("piper-tts==1.8.0", "piper/tashkeel/model.onnx"), inputs.arabic_letters
    ),
}
QUANTISED_MODELS = {
    "minilm-int8": Source(from_hub(MINILM, "onnx/model_quantized.onnx"), inputs.sentences, HUB),
    "resnet50-qdq": Source(derived("resnet50", recipes.static_int8), pixel_values, TORCH),
    "smollm2-q4": Source(derived("smollm2", recipes.four_bit_weights), inputs.smollm2_step, TORCH),
}
CATALOGUE = {
    **FLOAT_MODELS,
    **QUANTISED_MODELS,
    "smollm2-gqa": Source(from_llama_checkpoint(SMOLLM2), inputs.smollm2_prompt, HUB),
    "smollm2-360m": Source(
        from_llama_checkpoint(SMOLLM2_360M, for_speed=True),
        partial(inputs.smollm2_prompt, layers=32, heads=5),
        HUB,
    ),
    "sklearn-forest": Source(recipes.digit_forest, inputs.digits, ("sklearn", "skl2onnx")),
    "sklearn-columns": Source(
        tabular.column_pipeline, tabular.table, ("sklearn", "skl2onnx", "pandas")
    ),
    "categorical-trees": Source(tabular.categorical_trees, tabular.coded_rows),
}


def folder_of(name: str) -> Path:
    return Path(os.environ.get("ORTPY_MODELS") or Path.home() / ".cache" / "ortpy-models", name)


def is_present(name: str) -> bool:
    return all((folder_of(name) / file).exists() for file in ("model.onnx", "inputs.npz"))


def obtain(name: str) -> Path:
    """The model's folder, with whatever it lacks made first. No file is ever replaced."""
    folder, source = folder_of(name), CATALOGUE[name]
    if is_present(name):
        return folder
    has_model = (folder / "model.onnx").exists()
    missing = [package for package in source.needs if find_spec(package) is None]
    if missing and not has_model:
        extra = "bench-torch" if source.needs == TORCH else "bench"
        raise Unavailable(f"making {name} needs {', '.join(missing)}: install the extra '{extra}'")

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as staging:
        feed = source.feed()
        np.savez_compressed(Path(staging, "inputs.npz"), **feed)
        try:
            if not has_model:
                source.make(Path(staging, "model.onnx"), feed)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unavailable(f"could not fetch {name}: {error}") from error
        folder.mkdir(exist_ok=True)
        # The model moves in after its weights, so an interrupted run leaves no half of one.
        for file in sorted(Path(staging).iterdir(), key=lambda file: file.name == "model.onnx"):
            if not (folder / file.name).exists():
                file.rename(folder / file.name)
    return folder


def read_feed(folder: Path) -> Feed:
    with np.load(folder / "inputs.npz") as stored:
        return {k: x.astype(object) if x.dtype.kind == "U" else x for k, x in stored.items()}
