"""com.microsoft's BeamSearch, WhisperBeamSearch, GreedySearch and Sampling."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy import errors
from ortpy._kernels.dtypes import FLOAT32, INT32, numpy_type
from ortpy._kernels.runtime.control import Invoker
from ortpy.compiler.graph.ir import Fact, Graph, Node, Value
from ortpy.compiler.graph.reader import declared_shapes
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.bodies import own_inputs
from ortpy.compiler.opdef.infer import learn, operator_of
from ortpy.compiler.opdef.registry import MICROSOFT, operator
from ortpy.compiler.ops.text import token_search as search
from ortpy.compiler.ops.text.language_models import EncoderDecoder, Gpt, LanguageModel, Subgraph
from ortpy.compiler.ops.text.timestamps import Timestamps
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe

GPT, ENCODER_DECODER, WHISPER = range(3)
MAX_BEAMS = 128
MAX_LENGTH = 1 << 20


def _subgraph_facts(node: Node) -> None:
    """Ranks are as declared, and so are a cache's number of heads and their size."""
    for body in node.graphs:
        for value, shape in zip(body.inputs, declared_shapes(body).inputs, strict=False):
            if shape is not None:
                kept = (len(shape) - 3, len(shape) - 1) if len(shape) >= 4 else ()
                dims = [dim if axis in kept else None for axis, dim in enumerate(shape)]
                learn(value, Fact(value.dtype, dims))


class _Generator:
    """What all searches make of their node."""

    def __init__(self, node: Node) -> None:
        attrs = node.attrs
        self.attrs = {name: value for name, value in attrs.items() if isinstance(value, int)}
        self.input_names = operator_of(node).signature.inputs[: len(own_inputs(node))]
        if attrs["model_type"] not in (GPT, ENCODER_DECODER, WHISPER):
            raise errors.NotImplemented("model_type must be 0 (GPT-2), 1 (T5) or 2 (Whisper)")
        first = attrs["init_decoder" if attrs["model_type"] == GPT else "encoder"]
        if first is None and attrs["model_type"] != GPT:
            raise errors.InvalidGraph("model_type 1 and 2 need the attribute 'encoder'")
        self.first = Subgraph(first or attrs["decoder"], node)
        self.decoder = Subgraph(attrs["decoder"], node)
        names = [parameter.name for parameter in self.decoder.parameters]
        if "past_sequence_length" in names and attrs["model_type"] == GPT:
            raise errors.NotImplemented("a GPT-2 decoder whose past and present share a buffer")
        ids_shape = declared_shapes(attrs["decoder"]).inputs[0]
        self.takes_whole_sequences = ids_shape is not None and ids_shape[1:] != (1,)

    def start(
        self, invoke: Invoker, operands: tuple[Any, ...]
    ) -> tuple[LanguageModel, search.Rules, dict[str, Array]]:
        named = zip(self.input_names, operands, strict=False)
        inputs = {name: array for name, array in named if array is not None}
        captured = list(operands[len(self.input_names) :])
        model = self._model(inputs, lambda index, own: invoke(index, own + captured))
        rules = search.Rules(
            eos=self.attrs["eos_token_id"],
            pad=self.attrs["pad_token_id"],
            vocabulary=self.attrs["vocab_size"],
            max_length=_whole(inputs, "max_length", model.start.shape[1] + 1, MAX_LENGTH),
            min_length=int(_number(inputs, "min_length", 0)),
            repetition_penalty=_number(inputs, "repetition_penalty", 1.0),
            ngram_size=self.attrs["no_repeat_ngram_size"],
            vocab_mask=inputs.get("vocab_mask"),
            prefix_vocab_mask=inputs.get("prefix_vocab_mask"),
        )
        if not rules.repetition_penalty > 0:
            raise errors.InvalidArgument("repetition_penalty must be above 0")
        if (temperature := _number(inputs, "temperature", 1.0)) > 0:
            rules = rules._replace(temperature=temperature)
        if _number(inputs, "logits_processor", 0) == 1 and self.attrs["model_type"] == WHISPER:
            rules = rules._replace(last_rule=Timestamps.of(self.attrs).apply)
        return model, rules, inputs

    def _model(self, inputs: dict[str, Array], invoke: Any) -> LanguageModel:
        ids, mask = inputs["input_ids"], inputs.get("attention_mask")
        kind, pad = self.attrs["model_type"], self.attrs["pad_token_id"]
        if kind == WHISPER and (ids.ndim != 3 or ids.size == 0):
            raise errors.InvalidArgument("input_ids must be features of rank 3 that are not empty")
        if kind != WHISPER:
            _check_ids(ids, "input_ids")
            if mask is not None and mask.shape != ids.shape:
                raise errors.InvalidArgument("attention_mask must have the shape of input_ids")
        if kind == GPT:
            return Gpt(invoke, self.first, self.decoder, ids, mask, pad)
        first_token, source = self.attrs["decoder_start_token_id"], [ids]
        start = np.full((len(ids), 1), first_token, np.int32) if first_token >= 0 else ids
        if kind == WHISPER:
            _check_ids(start := inputs.get("decoder_input_ids", start), "decoder_input_ids")
            if len(start) != len(ids):
                raise errors.InvalidArgument("decoder_input_ids must have a row for each input")
        else:
            source.append(np.logical_or.accumulate(ids != pad, axis=1) if mask is None else mask)
        return EncoderDecoder(
            *(invoke, self.first, self.decoder, source, start),
            takes_whole_sequences=self.takes_whole_sequences,
        )


def _check_ids(ids: Array, name: str) -> None:
    if ids.dtype != np.int32 or ids.ndim != 2 or ids.size == 0:
        raise errors.InvalidArgument(f"{name} must be an int32 matrix that is not empty")


def _number(inputs: dict[str, Array], name: str, default: float) -> float:
    if name in inputs and inputs[name].size != 1:
        raise errors.InvalidArgument(f"{name} must hold one value")
    return float(inputs[name].item()) if name in inputs else default


def _whole(inputs: dict[str, Array], name: str, least: int, most: int) -> int:
    if not least <= (value := int(_number(inputs, name, least))) <= most:
        raise errors.InvalidArgument(f"{name} is {value}, but must be from {least} to {most}")
    return value


def _score_type(node: Node) -> int:
    penalty = node.input(5) or node.input(6)
    return penalty.dtype if penalty else FLOAT32


def _beam_facts(node: Node) -> list[Fact]:
    scores = _score_type(node)
    return [Fact(INT32, [None] * 3), *(Fact(scores, [None] * rank) for rank in (2, 4, 5, 1))]


@operator(domain=MICROSOFT, facts=_beam_facts, body_facts=_subgraph_facts, keeps_halves=True)
def beam_search(
    input_ids: Value,
    max_length: Value,
    min_length: Value | None = None,
    num_beams: Value | None = None,
    num_return_sequences: Value | None = None,
    length_penalty: Value | None = None,
    repetition_penalty: Value | None = None,
    vocab_mask: Value | None = None,
    prefix_vocab_mask: Value | None = None,
    attention_mask: Value | None = None,
    decoder_input_ids: Value | None = None,
    logits_processor: Value | None = None,
    *,
    decoder: Graph,
    eos_token_id: int,
    pad_token_id: int,
    decoder_start_token_id: int = -1,
    early_stopping: int = 0,
    encoder: Graph | None = None,
    init_decoder: Graph | None = None,
    model_type: int = GPT,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    node: Node,
) -> Recipe:
    return _beam_search(node)


@operator(domain=MICROSOFT, facts=_beam_facts, body_facts=_subgraph_facts, keeps_halves=True)
def whisper_beam_search(
    input_ids: Value,
    max_length: Value,
    min_length: Value | None = None,
    num_beams: Value | None = None,
    num_return_sequences: Value | None = None,
    length_penalty: Value | None = None,
    repetition_penalty: Value | None = None,
    vocab_mask: Value | None = None,
    prefix_vocab_mask: Value | None = None,
    attention_mask: Value | None = None,
    decoder_input_ids: Value | None = None,
    logits_processor: Value | None = None,
    cross_qk_layer_head: Value | None = None,
    extra_decoding_ids: Value | None = None,
    temperature: Value | None = None,
    *,
    decoder: Graph,
    eos_token_id: int,
    pad_token_id: int,
    beginning_timestamp_token_id: int = -1,
    decoder_output_cross_qk: int = 0,
    decoder_start_token_id: int = -1,
    early_stopping: int = 0,
    encoder: Graph | None = None,
    init_decoder: Graph | None = None,
    model_type: int = WHISPER,
    no_repeat_ngram_size: int = 0,
    no_speech_token_id: int = -1,
    no_timestamps_token_id: int = -1,
    start_of_lm_token_id: int = -1,
    transcribe_token_id: int = -1,
    translate_token_id: int = -1,
    vocab_size: int = -1,
    node: Node,
) -> Recipe:
    if decoder_output_cross_qk or extra_decoding_ids:
        raise errors.NotImplemented(
            "cross_qk and extra_decoding_ids, which need a GPU in onnxruntime"
        )
    return _beam_search(node)


def _beam_search(node: Node) -> Recipe:
    generator, output_count = _Generator(node), len(node.outputs)
    score_type = numpy_type(_score_type(node))

    def generate(invoke: Invoker, *operands: Any) -> list[Array]:
        model, rules, inputs = generator.start(invoke, operands)
        is_for_whisper = "decoder_input_ids" in inputs or _number(inputs, "logits_processor", 0)
        if is_for_whisper and generator.attrs["model_type"] != WHISPER:
            raise errors.NotImplemented("decoder_input_ids and logits_processor are for Whisper")
        width = _whole(inputs, "num_beams", 1, MAX_BEAMS)
        returned = _whole(inputs, "num_return_sequences", 1, width)
        penalty = _number(inputs, "length_penalty", 1.0)
        beams = search.Beams(width, returned, penalty, bool(generator.attrs["early_stopping"]))
        sequences, *scores, first = search.beam_search(
            model, rules, beams, keeps_scores=output_count > 2
        )
        if output_count > 4:
            if not 0 <= (silence := generator.attrs["no_speech_token_id"]) < first.shape[1]:
                raise errors.InvalidGraph("non_speech_probs needs a valid no_speech_token_id")
            scores += [np.empty((0,) * 5), first[:, silence]]
        return [sequences, *(array.astype(score_type, copy=False) for array in scores)]

    return kernels.Driver(generate, *(graph.plan for graph in node.graphs))


def _greedy_facts(node: Node) -> Fact:
    return Fact(INT32, [None, None])


@operator(domain=MICROSOFT, facts=_greedy_facts, body_facts=_subgraph_facts, keeps_halves=True)
def greedy_search(
    input_ids: Value,
    max_length: Value,
    min_length: Value | None = None,
    repetition_penalty: Value | None = None,
    vocab_mask: Value | None = None,
    prefix_vocab_mask: Value | None = None,
    attention_mask: Value | None = None,
    *,
    decoder: Graph,
    eos_token_id: int,
    pad_token_id: int,
    decoder_start_token_id: int = -1,
    encoder: Graph | None = None,
    init_decoder: Graph | None = None,
    model_type: int = GPT,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    node: Node,
) -> Recipe:
    generator = _Generator(node)

    def generate(invoke: Invoker, *operands: Any) -> list[Array]:
        model, rules, _ = generator.start(invoke, operands)
        return [search.greedy_search(model, rules)]

    return kernels.Driver(generate, *(graph.plan for graph in node.graphs))


def _sampling_facts(node: Node) -> list[Fact]:
    return [Fact(INT32, [None, None]), Fact(FLOAT32, [None, None])]


@operator(domain=MICROSOFT, facts=_sampling_facts, body_facts=_subgraph_facts, keeps_halves=True)
def sampling(
    input_ids: Value,
    max_length: Value,
    min_length: Value | None = None,
    repetition_penalty: Value | None = None,
    vocab_mask: Value | None = None,
    prefix_vocab_mask: Value | None = None,
    attention_mask: Value | None = None,
    presence_mask: Value | None = None,
    seed: Value | None = None,
    *,
    decoder: Graph,
    eos_token_id: int,
    pad_token_id: int,
    custom: int = 0,
    decoder_start_token_id: int = -1,
    encoder: Graph | None = None,
    filter_value: float = -1e20,
    init_decoder: Graph | None = None,
    min_tokens_to_keep: int = 0,
    model_type: int = GPT,
    no_repeat_ngram_size: int = 0,
    presence_penalty: float = 0.0,
    temperature: float = 1.0,
    top_p: float = 0.0,
    vocab_size: int = -1,
    node: Node,
) -> Recipe:
    """Without the input `seed` it is 0, so every call draws the same tokens."""
    generator = _Generator(node)

    def generate(invoke: Invoker, *operands: Any) -> list[Array]:
        model, rules, inputs = generator.start(invoke, operands)

        def penalise(scores: Array, sequences: Array) -> None:
            if (mask := inputs["presence_mask"]).shape != scores.shape:
                raise errors.InvalidArgument(
                    f"presence_mask must have the shape {list(scores.shape)}"
                )
            scores -= mask * np.float32(presence_penalty)

        rules = rules._replace(
            temperature=temperature if temperature > 0 else 1.0,
            last_rule=penalise if "presence_mask" in inputs else None,
        )
        first_state = _whole(inputs, "seed", 0, 2**31 - 1)
        draw = search.TopP(top_p, min_tokens_to_keep, bool(custom), filter_value, first_state)
        return [search.greedy_search(model, rules, draw), draw.filtered]

    return kernels.Driver(generate, *(graph.plan for graph in node.graphs))
