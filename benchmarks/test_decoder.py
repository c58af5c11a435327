"""ortpy.Decoder beside onnxruntime, and beside llama.cpp where that is installed."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from racing.answers import distance
from racing.race import OURS, REFERENCE, Runner
from racing.results import LLAMA_CPP, Result
from reference_models import read_feed
from reference_models.catalogue import SMOLLM2_360M
from reference_models.llama_cpp_file import write_gguf

DECODED = 32
ROUNDS = {512: 3, 4096: 1}  # by the prompt's length; a peer takes a minute to read the longer
TOLERANCE = 0.15  # int8 activations round differently, and the layers amplify that


@pytest.mark.parametrize("length", ROUNDS)
@pytest.mark.parametrize("name", ["smollm2-360m"])
def test_generation_with_a_decoder(
    judge: Callable[..., None], runners: list[Runner], folder: Path, name: str, length: int
) -> None:
    runtimes, threads = [OURS, REFERENCE], runners[0].threads
    if find_spec(LLAMA_CPP) and find_spec("gguf"):
        runtimes.append(LLAMA_CPP)
        if not (folder / "model.gguf").exists():
            write_gguf(SMOLLM2_360M, folder / "model.gguf")
    text = np.resize(read_feed(folder)["input_ids"], length + DECODED).tolist()
    # New processes, so that their peak memory is this case's.
    hosts = {runtime: Runner(runtime, threads) for runtime in runtimes}
    try:
        for host in hosts.values():
            host.call("load_decoder", folder, len(text))
        rounds = [
            {r: host.call("time_text", text[:length], text[length:]) for r, host in hosts.items()}
            for _ in range(ROUNDS[length])
        ]
        peaks = {runtime: host.call("peak_bytes") for runtime, host in hosts.items()}
    finally:
        for host in hosts.values():
            host.stop()

    error = distance(rounds[-1][OURS][2], rounds[-1][REFERENCE][2])
    assert error <= TOLERANCE
    prompt, token = ({r: min(one[r][part] for one in rounds) for r in runtimes} for part in (0, 1))
    judge(
        [one[OURS][0] for one in rounds],
        Result(f"decoder/prompt-of-{length}", threads, prompt, error=error),
        Result(f"decoder/token-after-{length}", threads, token, error=error),
        Result(f"decoder/memory-at-{length}", threads, peaks, "bytes", error),
    )
