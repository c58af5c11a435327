"""Saves a published model, its inputs and onnxruntime's answers, for a system that has no oracle.

Usage: python tests/targets/real_model.py FOLDER
"""

import shutil
import sys
from pathlib import Path

import numpy as np

from reference_models import obtain, read_feed

NAME = "minilm"
TOKENS = 12  # of one sentence: an emulator is slow


def main(folder):
    import onnxruntime

    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(obtain(NAME) / "model.onnx", folder / "model.onnx")
    feed = {name: value[:1, :TOKENS] for name, value in read_feed(obtain(NAME)).items()}
    np.savez(folder / "inputs.npz", **feed)
    np.save(
        folder / "answer.npy",
        onnxruntime.InferenceSession(folder / "model.onnx").run(None, feed)[0],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
