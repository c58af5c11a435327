"""Whole models: as they come, in batches, padded, with changing shapes, and generating text."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from ortpy.runtime.precisions import is_gainful
from racing.answers import FLOAT_TOLERANCE, PRECISION_TOLERANCES, QUANTISED_TOLERANCES
from racing.race import Case
from racing.workloads import Calls, Detections, Generation, PaddedStates, Workload
from reference_models import FLOAT_MODELS, QUANTISED_MODELS, inputs, read_feed

Racer = Callable[[Case], None]


def case_of(label: str, folder: Path, workload: Workload | None = None) -> Case:
    tolerance = QUANTISED_TOLERANCES.get(folder.name, FLOAT_TOLERANCE)
    case = Case(label, folder / "model.onnx", workload or one_call(folder), tolerance)
    return case._replace(is_quantised=folder.name in QUANTISED_MODELS)


def one_call(folder: Path, batch: int = 0) -> Calls:
    feed = inputs.with_batch(read_feed(folder), batch) if batch else read_feed(folder)
    return Detections(feed) if folder.name == "yolov8n" else Calls(feed)


def text(prompt_length: int, new_tokens: int) -> Generation:
    tokens = np.resize(inputs.PASSAGE, prompt_length + new_tokens)
    return Generation(tokens.tolist(), prompt_length, inputs.smollm2_cache(0))


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_float32(race: Racer, folder: Path, name: str) -> None:
    race(case_of(f"float32/{name}", folder))


@pytest.mark.parametrize("name", QUANTISED_MODELS)
def test_quantised(race: Racer, folder: Path, name: str) -> None:
    # The stored feed has a made-up cache, which amplifies rounding beyond any useful tolerance.
    workload = text(prompt_length=8, new_tokens=16) if name == "smollm2-q4" else None
    race(case_of(f"quantised/{name}", folder, workload))


@pytest.mark.parametrize("rows", [1, 10_000])
@pytest.mark.parametrize("name", ["sklearn-forest", "sklearn-columns", "categorical-trees"])
def test_classical(race: Racer, folder: Path, name: str, rows: int) -> None:
    feed = {key: np.resize(x, (rows, *x.shape[1:])) for key, x in read_feed(folder).items()}
    race(case_of(f"classical/{name}-x{rows}", folder, Calls(feed)))


@pytest.mark.parametrize("precision", PRECISION_TOLERANCES)
@pytest.mark.parametrize(
    "name", ["resnet50", "minilm", "vit-base", "distilbert", "whisper-encoder", "yolov8n"]
)
def test_precision(race: Racer, folder: Path, name: str, precision: str) -> None:
    """The peers stay in float32, except OpenVINO under bfloat16."""
    if not is_gainful(precision):
        pytest.skip(f"this CPU gains nothing from {precision}")
    case, tolerance = case_of(f"{precision}/{name}", folder), PRECISION_TOLERANCES[precision]
    race(case._replace(tolerance=tolerance, settings={"precision": precision}))


@pytest.mark.parametrize("size", [1, 8, 32])
@pytest.mark.parametrize("name", ["resnet50", "minilm", "magika"])
def test_batch(race: Racer, folder: Path, name: str, size: int) -> None:
    race(case_of(f"batch/{name}-x{size:02}", folder, one_call(folder, size)))


SHORT_TEXTS = (9, 12, 25, 7, 25, 9, 43, 16)


@pytest.mark.parametrize("name", ["minilm", "minilm-int8"])
def test_padded_states(race: Racer, folder: Path, name: str) -> None:
    """Short texts padded to 256 tokens, as Chroma sends them."""
    workload = PaddedStates(inputs.sentences(SHORT_TEXTS, padded_to=256))
    case = case_of(f"padded/{name}-states", folder, workload)
    race(case._replace(settings={"skip_padding": True}))


@pytest.mark.parametrize("name", ["distilbert"])
def test_padded_classifier(race: Racer, folder: Path, name: str) -> None:
    """Texts of mixed lengths, padded to the longest. It needs no option."""
    feed = inputs.sentences((*SHORT_TEXTS[:-1], 132), token_types=False)
    race(case_of(f"padded/{name}", folder, Calls(feed)))


def sentences() -> Calls:
    lengths = np.random.default_rng(0).permutation(range(5, 65, 3))
    return Calls(*(inputs.sentences([length]) for length in lengths))


CHANGING_SHAPES = {
    "minilm": sentences,
    "piper": lambda: Calls(*(inputs.phonemes(count) for count in (23, 9, 46, 15, 33))),
    "smollm2": lambda: text(prompt_length=8, new_tokens=32),
}


@pytest.mark.parametrize("name", CHANGING_SHAPES)
def test_changing_shapes(race: Racer, folder: Path, name: str) -> None:
    race(case_of(f"changing-shapes/{name}", folder, CHANGING_SHAPES[name]()))


@pytest.mark.parametrize("name", ["smollm2", "smollm2-q4"])
def test_generation(race: Racer, folder: Path, name: str) -> None:
    race(case_of(f"generation/{name}", folder, text(prompt_length=512, new_tokens=128)))
