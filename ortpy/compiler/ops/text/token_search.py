"""Greedy search, sampling and beam search over a language model."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ortpy.compiler.ops.text.language_models import LanguageModel
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Array

FORBIDDEN = np.finfo(np.float32).min
UNSTARTED = -1e9  # the score of all beams but the first, which would otherwise be its twins


class Rules(NamedTuple):
    """What may be generated."""

    eos: int
    pad: int
    vocabulary: int  # or not positive, if it is as wide as the logits
    max_length: int
    min_length: int
    repetition_penalty: float
    ngram_size: int
    vocab_mask: Array | None
    prefix_vocab_mask: Array | None
    temperature: float = 1.0
    last_rule: Callable[[Array, Array], None] | None = None  # changes the scores, given sequences

    def last_logits(self, logits: Array, rows: int) -> Array:
        """A float32 copy of the last token's, without any padding of the vocabulary."""
        if logits.ndim != 3 or len(logits) != rows or logits.shape[2] < max(self.vocabulary, 1):
            raise InvalidArgument(f"the decoder's logits have the shape {list(logits.shape)}")
        return logits[:, -1, : self.vocabulary if self.vocabulary > 0 else None].astype(np.float32)

    def apply(self, scores: Array, sequences: Array, *, is_first: bool) -> None:
        length, width = sequences.shape[1], scores.shape[1]
        indexes_scores = self.repetition_penalty != 1 or self.ngram_size > 0
        if is_first and indexes_scores and not 0 <= sequences.min() <= sequences.max() < width:
            raise InvalidArgument(f"input_ids has tokens outside the vocabulary of {width}")
        if self.repetition_penalty != 1:
            seen, penalty = np.take_along_axis(scores, sequences, 1), self.repetition_penalty
            lowered = np.where(seen < 0, seen * penalty, seen / penalty)
            np.put_along_axis(scores, sequences, lowered, 1)
        if 0 < self.ngram_size <= length:
            grams = np.lib.stride_tricks.sliding_window_view(sequences, self.ngram_size, axis=1)
            ending = sequences[:, None, length - self.ngram_size + 1 :]
            rows, starts = np.nonzero((grams[:, :, :-1] == ending).all(2))
            scores[rows, grams[rows, starts, -1]] = FORBIDDEN
        if self.vocab_mask is not None:
            scores[:, _checked_mask(self.vocab_mask, (width,), "vocab_mask")] = FORBIDDEN
        if is_first and self.prefix_vocab_mask is not None:
            mask = _checked_mask(self.prefix_vocab_mask, scores.shape, "prefix_vocab_mask")
            scores[mask] = FORBIDDEN
        if length < self.min_length and 0 <= self.eos < width:
            scores[:, self.eos] = FORBIDDEN
        if self.temperature != 1:
            with np.errstate(over="ignore"):
                scores /= np.float32(self.temperature)
        if self.last_rule is not None:
            self.last_rule(scores, sequences)


def _checked_mask(mask: Array, shape: tuple[int, ...], name: str) -> Array:
    if mask.shape != shape:
        raise InvalidArgument(f"{name} has the shape {list(mask.shape)}, not {list(shape)}")
    forbidden: Array = mask == 0
    return forbidden


def greedy_search(
    model: LanguageModel, rules: Rules, choose: Callable[[Array], Array] = lambda x: x.argmax(1)
) -> Array:
    """[batch, max_length]. The end token and all after it are padding."""
    rows, start = model.start.shape
    sequences = np.full((rows, rules.max_length), rules.pad, np.int32)
    sequences[:, :start] = model.start
    ended = np.zeros(rows, bool)
    for length in range(start, rules.max_length):
        so_far, is_first = sequences[:, :length], length == start
        logits = model.first_logits() if is_first else model.next_logits(so_far, None)
        scores = rules.last_logits(logits, rows)
        rules.apply(scores, so_far, is_first=is_first)
        tokens = choose(scores)
        ended |= tokens == rules.eos
        if ended.all():
            break
        sequences[:, length] = np.where(ended, rules.pad, tokens)
    return sequences


class TopP:
    """Draws each row's token from the likeliest, with onnxruntime's random numbers on Linux."""

    MULTIPLIER, MODULUS = 16807, 2**31 - 1  # Park and Miller's generator

    def __init__(
        self, share: float, least_kept: int, is_custom: bool, fill: float, seed: int
    ) -> None:
        self.share, self.least_kept, self.is_custom, self.fill = share, least_kept, is_custom, fill
        self.state = seed % self.MODULUS or 1
        self.filtered = np.empty((0, 0), np.float32)  # the last step's scores

    def __call__(self, scores: Array) -> Array:
        order = np.argsort(-scores if self.is_custom else scores, axis=1, kind="stable")
        sums = np.exp(_log_softmax(np.take_along_axis(scores, order, 1))).cumsum(1)
        if self.is_custom:  # each token that follows the share
            dropped = np.pad(sums[:, :-1] > self.share, ((0, 0), (1, 0)))
        else:  # the unlikeliest, as far as they fit in the rest; never the likeliest
            dropped = sums <= np.float32(1) - np.float32(self.share)
            dropped[:, -max(self.least_kept, 1) :] = False
        scores[np.nonzero(dropped)[0], order[dropped]] = self.fill
        self.filtered = scores
        sums = np.exp(scores.astype(np.float64) - scores.max(1, keepdims=True)).cumsum(1)
        drawn = [np.searchsorted(row[:-1], self._uniform() * row[-1], "right") for row in sums]
        return np.array(drawn)

    def _uniform(self) -> float:
        low = self.state * self.MULTIPLIER % self.MODULUS
        self.state = low * self.MULTIPLIER % self.MODULUS
        return (low - 1 + (self.state - 1) * (self.MODULUS - 1)) / (self.MODULUS - 1) ** 2


class Beams(NamedTuple):
    width: int
    returned: int
    length_penalty: float
    early_stopping: bool


class Finished:
    """The best complete sequences for one member of the batch."""

    def __init__(self, beams: Beams) -> None:
        self.beams = beams
        self.best: list[tuple[float, Array]] = []
        self.is_final = False

    def _score(self, log_probability: float, length: int) -> float:
        return float(np.float32(log_probability) / np.float32(length) ** self.beams.length_penalty)

    def add(self, sequence: Array, log_probability: float) -> None:
        self.best.append((self._score(log_probability, len(sequence)), sequence))
        self.best.sort(key=lambda entry: -entry[0])
        del self.best[self.beams.width :]

    def close_if_unbeatable(self, log_probability: float, length: int) -> None:
        if len(self.best) == self.beams.width:
            bound = self._score(log_probability, length)
            self.is_final = self.beams.early_stopping or self.best[-1][0] >= bound


def beam_search(
    model: LanguageModel, rules: Rules, beams: Beams, *, keeps_scores: bool
) -> list[Array]:
    """The sequences, their scores, if asked for each step's score of every continuation, and the
    probabilities of the first token.
    """
    batch, start = model.start.shape
    finished = [Finished(beams) for _ in range(batch)]
    # Beams are alike at first, so the prompt is run once for each member and not for each beam.
    members = np.repeat(np.arange(batch), beams.width)
    scores = _log_softmax(rules.last_logits(model.first_logits(), batch))
    first_probabilities = np.exp(scores)
    rules.apply(scores, model.start, is_first=True)
    scores, sequences = scores[members], model.start[members]
    totals = np.tile(np.array([0] + [UNSTARTED] * (beams.width - 1), np.float32), batch)
    steps = rules.max_length - start if keeps_scores else 0
    history = np.zeros((steps, batch, beams.width, scores.shape[1]), np.float32)

    for length in range(start, rules.max_length):
        scores += totals[:, None]
        if keeps_scores:
            history[length - start] = scores.reshape(history.shape[1:])
        parents, tokens, totals = _advance(scores, sequences, finished, rules)
        sequences = np.concatenate([sequences[parents], tokens[:, None]], axis=1)
        if length + 1 == rules.max_length or all(member.is_final for member in finished):
            break
        logits = model.next_logits(sequences, members if length == start else parents)
        scores = _log_softmax(rules.last_logits(logits, len(members)))
        rules.apply(scores, sequences, is_first=False)

    for member, sequence, total in zip(members, sequences, totals, strict=True):
        if not finished[member].is_final:
            finished[member].add(sequence, total)
    return [*_best_of(finished, rules, beams.returned), history, first_probabilities]


def _advance(
    scores: Array, sequences: Array, finished: list[Finished], rules: Rules
) -> tuple[Array, Array, Array]:
    """For each new beam: the row that it continues, its next token, and its log-probability."""
    rows, vocabulary = scores.shape
    width = rows // len(finished)
    parents, tokens = np.zeros(rows, np.int64), np.full(rows, rules.pad, np.int32)
    totals = np.zeros(rows, np.float32)
    candidates = scores.reshape(len(finished), -1)
    # At most half of these end their sequence, so the others fill the beams.
    ranked = np.array([_largest(row, 2 * width) for row in candidates])
    best = np.take_along_axis(candidates, ranked, 1)
    for number, member in enumerate(finished):
        if member.is_final:
            continue
        row = first = number * width
        for rank, total in enumerate(best[number]):
            beam, token = divmod(ranked[number, rank], vocabulary)
            if token != rules.eos:
                parents[row], tokens[row], totals[row] = first + beam, token, total
                if (row := row + 1) == first + width:
                    break
            elif rank < width:
                member.add(sequences[first + beam], total)
        # After the first member, this window reaches into earlier members' candidates. It is the
        # one that onnxruntime uses, and a batch gives the same tokens only if it stops as late.
        member.close_if_unbeatable(best.flat[first : first + 2 * width].max(), sequences.shape[1])
    return parents, tokens, totals


def _largest(values: Array, count: int) -> Array:
    """The indices of the largest values, in order; of equal ones, the earlier comes first."""
    count = min(count, len(values))
    # A bound from a sample spares sorting the rest, and NaNs stay in, to be ranked last.
    sample = values[:: max(1, len(values) // (512 * count))]
    contenders = np.flatnonzero(~(values < -np.partition(-sample, count - 1)[count - 1]))
    return contenders[np.argsort(-values[contenders], kind="stable")[:count]]


def _log_softmax(logits: Array) -> Array:
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    return logits


def _best_of(finished: list[Finished], rules: Rules, count: int) -> tuple[Array, Array]:
    sequences = np.full((len(finished), count, rules.max_length), rules.pad, np.int32)
    scores = np.zeros((len(finished), count), np.float32)
    for index, member in enumerate(finished):
        for rank, (score, sequence) in enumerate(member.best[:count]):
            sequences[index, rank, : len(sequence)], scores[index, rank] = sequence, score
    return sequences, scores
