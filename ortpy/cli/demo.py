"""ortpy demo. tools/train_demo_model.py makes the model and its samples."""

from __future__ import annotations

import statistics
import timeit
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from ortpy._kernels.runtime.core import ISA
from ortpy.cli.terminal import say, to_json
from ortpy.session import InferenceSession

DATA = Path(__file__).parent / "demo_data"
SHADES = "  ..::++**####@@@"  # for the pixel values 0 to 16
SHOWN = 5


def configure(parser: ArgumentParser) -> None:
    pass


def main(args: Namespace) -> int:
    session = InferenceSession(DATA / "digits.onnx")
    with np.load(DATA / "samples.npz") as samples:
        pixels, labels = samples["images"], samples["labels"]
    images = pixels[:, None].astype(np.float32)
    (probabilities,) = session.run(None, {"image": images})
    predictions = probabilities.argmax(axis=1)
    one = {"image": images[:1]}
    seconds = statistics.median(timeit.repeat(lambda: session.run(None, one), number=1, repeat=500))
    correct = int((predictions == labels).sum())
    if args.json:
        answers = {"predictions": predictions, "labels": labels, "correct": correct}
        print(to_json(answers | {"latency_ms": seconds * 1000, "instruction_set": ISA}))
        return 0

    say("A small convolutional network reads handwritten digits that it was not trained on.", "")
    for row in range(pixels.shape[1]):
        say("".join(SHADES[p] * 2 for image in pixels[:SHOWN] for p in image[row]).rstrip())
    say("".join(f"{f'{predictions[i]} ({probabilities[i].max():.1%})':^16}" for i in range(SHOWN)))
    say("", f"Correct:          {correct} of {len(labels)} images")
    say(f"Latency:          {seconds * 1e6:.1f} microseconds for one image")
    say(f"Instruction set:  {ISA}", f"Model:            {DATA / 'digits.onnx'}")
    return 0
