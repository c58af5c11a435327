"""How often each precision changes what a model decides, beside onnxruntime's quantize_dynamic.

    python benchmarks/task_accuracy.py [MODEL ...]

The inputs are real, and need no download: sentences of Python's language reference, and crops of
scikit-learn's two photographs. They have no labels, so every answer is held against float32's.
"""

import argparse
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import ortpy
from ortpy.runtime.precisions import PRECISIONS, is_gainful
from reference_models import obtain
from reference_models.catalogue import MINILM
from reference_models.inputs import Feed

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Array = NDArray[Any]
BATCH, CROP = 16, 224


def sentences(count: int) -> Iterator[Feed]:
    """In batches of like length. Both text models have BERT's vocabulary."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    prose = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,\"()-]{40,140}\.", prose)))
    chosen = np.random.default_rng(0).permutation(found)[:count].tolist()
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    chosen.sort(key=lambda sentence: len(tokenizer.encode(sentence)))
    for start in range(0, len(chosen), BATCH):
        ids = np.array([x.ids for x in tokenizer.encode_batch(chosen[start : start + BATCH])])
        yield {"input_ids": ids, "attention_mask": (ids > 0) * 1, "token_type_ids": ids * 0}


def crops(count: int, mean: Any, deviation: Any) -> Iterator[Feed]:
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photographs, random = load_sample_images().images, np.random.default_rng(0)
    for index in range(count):
        pixels = photographs[index % len(photographs)]
        side = random.integers(CROP // 2, min(pixels.shape[:2]))
        top, left = (random.integers(length - side + 1) for length in pixels.shape[:2])
        crop = Image.fromarray(pixels[top : top + side, left : left + side]).resize((CROP, CROP))
        normalised = (np.asarray(crop) / 255 - mean) / deviation
        yield {"pixel_values": normalised.transpose(2, 0, 1)[None].astype(np.float32)}


def embeddings(states: Array, feed: Feed) -> Array:
    total: Array = (states * feed["attention_mask"][..., None]).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)  # type: ignore[no-any-return]


def nearest_neighbours(vectors: Array) -> Array:
    return np.asarray((vectors @ vectors.T - 2 * np.eye(len(vectors))).argmax(axis=1))


class Task(NamedTuple):
    decision: str
    feeds: Callable[[], Iterator[Feed]]
    rows: Callable[[Array, Feed], Array] = lambda output, feed: output
    decide: Callable[[Array], Array] = lambda logits: logits.argmax(axis=1)


TASKS = {
    "minilm": Task("nearest neighbour", lambda: sentences(500), embeddings, nearest_neighbours),
    "distilbert": Task("sentiment", lambda: sentences(500)),
    "resnet50": Task("class", lambda: crops(100, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])),
    "vit-base": Task("class", lambda: crops(50, 0.5, 0.5)),
}


def sessions(model: Path) -> Iterator[tuple[str, Any]]:
    import onnxruntime
    from onnxruntime.quantization import QuantType, quantize_dynamic

    for precision in ("float32", *filter(is_gainful, PRECISIONS[1:])):
        options = ortpy.SessionOptions()
        options.precision, options.intra_op_num_threads = precision, 1
        yield precision, ortpy.InferenceSession(model, options)
    peer_options = onnxruntime.SessionOptions()
    peer_options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        quantised = Path(folder, "model.onnx")
        quantize_dynamic(model, quantised, weight_type=QuantType.QInt8)
        yield "quantize_dynamic", onnxruntime.InferenceSession(quantised, peer_options)


def measure(name: str, task: Task) -> str:
    feeds, results = list(task.feeds()), {}
    for label, session in sessions(obtain(name) / "model.onnx"):
        names = [entry.name for entry in session.get_inputs()]
        outputs = (session.run(None, {name: feed[name] for name in names})[0] for feed in feeds)
        results[label] = np.concatenate(list(map(task.rows, outputs, feeds)))
    exact = results.pop("float32")
    cells = [
        f"{label}: {np.count_nonzero(task.decide(rows) != task.decide(exact))} changed, "
        f"error {np.linalg.norm(rows - exact) / np.linalg.norm(exact):.2g}"
        for label, rows in results.items()
    ]
    return " | ".join([f"{name}, {task.decision}, {len(exact)} samples", *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", metavar="MODEL", nargs="*", help=f"of {', '.join(TASKS)}")
    names = parser.parse_args().models or list(TASKS)
    if unknown := set(names) - TASKS.keys():
        parser.error(f"there is no task for {', '.join(sorted(unknown))}")
    logging.disable(logging.WARNING)  # the quantiser's advice
    for name in names:
        print(measure(name, TASKS[name]), flush=True)


if __name__ == "__main__":
    main()
