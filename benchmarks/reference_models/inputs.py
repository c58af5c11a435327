"""Seeded inputs with the shapes and ranges that each model meets in use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Feed = dict[str, NDArray[Any]]

# fmt: off
# An English sentence as the Piper voice's phoneme ids.
PHONEMES = (
    50, 3, 17, 88, 120, 52, 28, 74, 26, 3, 88, 120, 102, 26, 32, 14, 74, 25, 3, 20, 50, 38, 3, 32,
    59, 3, 66, 120, 74, 34, 3, 41, 59, 3, 31, 120, 18, 74, 25, 3, 120, 14, 26, 31, 59, 38, 3, 14,
    38, 3, 41, 59, 3, 35, 120, 52, 26, 3, 74, 32, 3, 88, 74, 28, 24, 120, 18, 74, 31, 74, 38, 8, 3,
    121, 52, 26, 3, 88, 120, 21, 59, 24, 3, 25, 120, 52, 17, 59, 24, 38, 3, 14, 26, 17, 3, 88, 120,
    21, 59, 24, 3, 120, 74, 26, 28, 100, 32, 31, 10,
)
# Two English sentences as SmolLM2's tokens.
PASSAGE = (
    504, 1573, 33059, 9318, 418, 260, 1112, 282, 253, 6260, 3398, 28, 284, 897, 9053, 624, 40061,
    30324, 260, 24224, 288, 1420, 260, 17559, 30, 44866, 1869, 578, 418, 3426, 12635, 327, 260,
    11225, 28, 975, 357, 3783, 601, 837, 260, 7739, 2585, 284, 638, 1869, 502, 592, 429, 1478, 30,
    198,
)
# fmt: on


def noise(*shape: int, scale: float = 1, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng([seed, *shape]).normal(0, scale, shape).astype(np.float32)


def picture(*shape: int, low: float, high: float) -> NDArray[np.float32]:
    """Patches of several sizes laid over each other, so that there are edges and flat areas."""
    *planes, height, width = shape
    total = np.zeros(shape, np.float32)
    for size in (2, 8, 32):
        patches = noise(*planes, -(-height // size), -(-width // size), scale=size**0.5)
        total += patches.repeat(size, -2).repeat(size, -1)[..., :height, :width]
    return np.interp(total, (total.min(), total.max()), (low, high)).astype(np.float32)


def photograph(name: str) -> Feed:
    """An image normalised as ImageNet's classifiers expect."""
    return {name: picture(1, 3, 224, 224, low=-2.1, high=2.2)}


def sentences(
    lengths: Sequence[int] = (12, 27, 18, 9), *, token_types: bool = True, padded_to: int = 0
) -> Feed:
    """A padded batch of common words from BERT's vocabulary, each between [CLS] and [SEP]."""
    random = np.random.default_rng(lengths)
    ids = np.zeros((len(lengths), max(padded_to, *lengths)), np.int64)
    for row, length in zip(ids, lengths, strict=True):
        row[:length] = [101, *random.integers(1996, 8000, length - 2), 102]
    feed = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}
    return feed | {"token_type_ids": np.zeros_like(ids)} if token_types else feed


def phonemes(count: int = len(PHONEMES), start: int = 0) -> Feed:
    """Part of a sentence for Piper. Both noise scales are 0, so that the audio is repeatable."""
    ids = np.zeros((1, 2 * count + 3), np.int64)
    ids[0, ::2] = [1, *PHONEMES[start : start + count], 2]
    return {
        "input": ids,
        "input_lengths": np.array([ids.size], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def voice_frame() -> Feed:
    seconds = np.arange(576) / 16000
    hum = sum(np.sin(2 * np.pi * 140 * harmonic * seconds) / harmonic for harmonic in range(1, 9))
    return {
        "input": (0.05 * hum + noise(1, 576, scale=0.005)).astype(np.float32),
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000, np.int64),
    }


def file_bytes() -> Feed:
    source = b"".join(b"def scale_%d(x):\n    return x * %d\n\n" % (n, n) for n in range(80))
    return {"bytes": np.frombuffer(source[:2048], np.uint8).astype(np.int32)[None]}


def arabic_letters() -> Feed:
    letters = np.random.default_rng(0).integers(24, 54, (1, 28), np.int64)
    return {
        "char_inputs": letters,
        "diac_inputs": np.zeros_like(letters),
        "input_lengths": np.array([letters.size], np.int64),
    }


def smollm2_cache(length: int, layers: int = 30, heads: int = 3) -> Feed:
    return {
        f"past_key_values.{layer}.{kind}": noise(1, heads, length, 64, scale=scale, seed=layer)
        for layer in range(layers)
        for kind, scale in (("key", 1), ("value", 0.1))
    }


def smollm2_step(past: int = 22, new: int = 2) -> Feed:
    return {
        "input_ids": np.array([PASSAGE[past : past + new]], np.int64),
        "attention_mask": np.ones((1, past + new), np.int64),
        "position_ids": np.arange(past, past + new, dtype=np.int64)[None],
        **smollm2_cache(past),
    }


def smollm2_prompt(**sizes: int) -> Feed:
    ids = np.array([PASSAGE], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **smollm2_cache(0, **sizes)}


def t5_step() -> Feed:
    ids = np.random.default_rng(0).integers(3, 20000, (4, 6), np.int64)
    ids[:, 0] = 0
    return {
        "input_ids": ids,
        "encoder_hidden_states": noise(4, 33, 512, scale=0.15),
        "encoder_attention_mask": (np.arange(33) < [[18], [33], [24], [14]]).astype(np.int64),
    }


def digits() -> Feed:
    from sklearn.datasets import load_digits

    return {"X": load_digits().data[:200].astype(np.float32)}


def with_batch(feed: Feed, size: int) -> Feed:
    """The feed with its examples repeated or cut to that batch size."""
    return {name: array.take(range(size), axis=0, mode="wrap") for name, array in feed.items()}
