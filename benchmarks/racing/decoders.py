"""A language model in each runtime, behind one interface: start a sequence, and append to it."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

Append = Callable[[list[int]], Any]  # gives the last position's logits
Start = Callable[[], Append]
PIECE = 512  # tokens in one call to a peer; llama.cpp's own default


def open_ortpy(folder: Path, threads: int, capacity: int) -> Start:
    import ortpy

    options = ortpy.SessionOptions()
    options.intra_op_num_threads = threads
    decoder = ortpy.Decoder(folder / "model.onnx", options)
    return lambda: decoder.start().append


def open_onnxruntime(folder: Path, threads: int, capacity: int) -> Start:
    """Driven as onnxruntime-genai drives it: each cache is one buffer, bound both ways."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    binding, caches = session.io_binding(), []
    for past in session.get_inputs()[2:]:
        zeros = np.zeros((1, past.shape[1], capacity, past.shape[3]), np.float32)
        caches.append(onnxruntime.OrtValue.ortvalue_from_numpy(zeros))

    def start() -> Append:
        length = 0

        def append(tokens: list[int]) -> Any:
            nonlocal length
            for first in range(0, len(tokens), PIECE):
                length += len(piece := tokens[first : first + PIECE])
                binding.bind_cpu_input("input_ids", np.array([piece], np.int64))
                binding.bind_cpu_input("attention_mask", np.ones((1, length), np.int64))
                binding.bind_output("logits")
                session.run_with_iobinding(binding)
            return binding.get_outputs()[-1].numpy()[0, -1].copy()

        return append

    states = zip(session.get_inputs()[2:], session.get_outputs()[1:], caches, strict=True)
    for past, present, cache in states:
        binding.bind_ortvalue_input(past.name, cache)
        binding.bind_ortvalue_output(present.name, cache)
    return start


def open_llama_cpp(folder: Path, threads: int, capacity: int) -> Start:
    import llama_cpp as c

    c.llama_backend_init()
    path = bytes(folder / "model.gguf")
    model = c.llama_model_load_from_file(path, c.llama_model_default_params())
    settings = c.llama_context_default_params()
    settings.n_ctx = settings.n_batch = capacity
    settings.n_threads = settings.n_threads_batch = threads
    context = c.llama_init_from_model(model, settings)
    vocabulary = c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))

    def append(tokens: list[int]) -> Any:
        ids = (c.llama_token * len(tokens))(*tokens)
        if status := c.llama_decode(context, c.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(c.llama_get_logits_ith(context, -1), (vocabulary,)).copy()

    def start() -> Append:
        c.llama_memory_clear(c.llama_get_memory(context), False)
        return append

    return start


OPENERS = {"ortpy": open_ortpy, "onnxruntime": open_onnxruntime, "llama_cpp": open_llama_cpp}


def time_text(start: Start, prompt: list[int], rest: list[int]) -> tuple[float, float, Any]:
    """The seconds for the prompt, the median seconds for each later token, and the last logits."""
    append, began = start(), time.perf_counter()
    logits = append(prompt)
    moments = [time.perf_counter()]
    for token in rest:
        logits = append([token])
        moments.append(time.perf_counter())
    return moments[0] - began, median(np.diff(moments).tolist()), logits
