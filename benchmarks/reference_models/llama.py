"""A published Llama checkpoint as a 4-bit decoder with a cache, made without PyTorch.

The graph has the operators and the names that onnxruntime-genai's builder writes.
"""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from reference_models.recipes import Recipe

MICROSOFT = "com.microsoft"
BLOCK = 32  # weights that share a scale
POSITIONS = 512


def read_checkpoint(repo: str) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Its config and its weights."""
    from huggingface_hub import hf_hub_download

    config = json.loads(Path(hf_hub_download(repo, "config.json")).read_bytes())
    return config, read_safetensors(Path(hf_hub_download(repo, "model.safetensors")))


def from_llama_checkpoint(repo: str, *, for_speed: bool = False) -> Recipe:
    """`for_speed` adds the builder's defaults: int8 activations, a 4-bit table of embeddings, and
    the whole context. Runtimes then agree only loosely.
    """
    return lambda path, feed: onnx.save(Decoder(*read_checkpoint(repo), for_speed).model(), path)


def read_safetensors(path: Path) -> dict[str, NDArray[Any]]:
    """Of bfloat16 tensors. The file is a length, a JSON header of that length, and the data."""
    data = np.memmap(path, np.uint8, "r")
    start = 8 + int(data[:8].view("<u8")[0])
    return {
        name: data[start:][slice(*entry["data_offsets"])]
        .view({"BF16": ml_dtypes.bfloat16}[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in json.loads(data[8:start].tobytes()).items()
        if name != "__metadata__"
    }


class Decoder:
    def __init__(
        self, config: dict[str, Any], weights: dict[str, NDArray[Any]], for_speed: bool
    ) -> None:
        self.config, self.weights, self.for_speed = config, weights, for_speed
        self.head_size = config["hidden_size"] // config["num_attention_heads"]
        self.graph = helper.make_graph([], "decoder", [], [])

    def model(self) -> onnx.ModelProto:
        for name, length in (("input_ids", "new"), ("attention_mask", "total")):
            self.graph.input.append(declared(name, TensorProto.INT64, "batch", length))
        x = self.embedding()
        positions = self.lengths_and_rotations()
        for layer in range(self.config["num_hidden_layers"]):
            x = self.node("Add", x, self.attention(x, layer, positions))
            x = self.node("Add", x, self.feed_forward(x, f"model.layers.{layer}"))
        head = "model.embed_tokens" if self.config["tie_word_embeddings"] else "lm_head"
        self.linear(self.norm(x, "model.norm"), head)
        self.graph.node[-1].output[0] = "logits"
        self.graph.output.insert(0, declared("logits", TensorProto.FLOAT, "batch", "new", None))
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(self.graph, ir_version=8, opset_imports=opsets)

    def embedding(self) -> str:
        table = self.weights["model.embed_tokens.weight"]
        if not self.for_speed:
            rows = self.node("Gather", self.constant(table.astype(np.float16)), "input_ids")
            return self.node("Cast", rows, to=TensorProto.FLOAT)
        packed, scales = in_four_bits(table)
        operands = self.constant(packed.reshape(len(table), -1)), "input_ids", self.constant(scales)
        return self.node("GatherBlockQuantized", *operands, domain=MICROSOFT, block_size=BLOCK)

    def lengths_and_rotations(self) -> list[str]:
        """The operands of GroupQueryAttention that follow its caches."""
        one = self.constant(np.array([1], np.int64))
        lengths = self.node("ReduceSum", "attention_mask", one, keepdims=0)
        counts = self.node("Sub", lengths, one), self.node("ReduceMax", lengths, keepdims=0)
        rates = self.config["rope_theta"] ** -np.arange(0, 1, 2 / self.head_size)
        count = self.config["max_position_embeddings"] if self.for_speed else POSITIONS
        angles = np.outer(np.arange(count), rates)
        return [
            *(self.node("Cast", length, to=TensorProto.INT32) for length in counts),
            *(self.constant(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)),
        ]

    def attention(self, x: str, layer: int, positions: list[str]) -> str:
        prefix, heads = f"model.layers.{layer}", self.config["num_key_value_heads"]
        x = self.norm(x, f"{prefix}.input_layernorm")
        projected = [self.linear(x, f"{prefix}.self_attn.{kind}_proj") for kind in "qkv"]
        past, present = (
            [f"{role}.{layer}.{kind}" for kind in ("key", "value")]
            for role in ("past_key_values", "present")
        )
        sides = (self.graph.input, past, "past"), (self.graph.output, present, "total")
        for side, names, length in sides:
            shape = "batch", heads, length, self.head_size
            side.extend(declared(name, TensorProto.FLOAT, *shape) for name in names)
        y = self.node(
            "GroupQueryAttention",
            *(*projected, *past, *positions),
            domain=MICROSOFT,
            num_heads=self.config["num_attention_heads"],
            kv_num_heads=heads,
            do_rotary=1,
        )
        self.graph.node[-1].output.extend(present)
        return self.linear(y, f"{prefix}.self_attn.o_proj")

    def feed_forward(self, x: str, prefix: str) -> str:
        x = self.norm(x, f"{prefix}.post_attention_layernorm")
        gate, up = (self.linear(x, f"{prefix}.mlp.{kind}_proj") for kind in ("gate", "up"))
        gated = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.linear(gated, f"{prefix}.mlp.down_proj")

    def norm(self, x: str, name: str) -> str:
        gain = self.constant(self.weights[f"{name}.weight"].astype(np.float32))
        epsilon = self.config["rms_norm_eps"]
        return self.node("SimplifiedLayerNormalization", x, gain, epsilon=epsilon)

    def linear(self, x: str, name: str) -> str:
        outputs, inputs = (weights := self.weights[f"{name}.weight"]).shape
        packed, scales = in_four_bits(weights)
        operands = x, self.constant(packed), self.constant(scales.ravel())
        sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": BLOCK}
        sizes |= {"accuracy_level": 4} if self.for_speed else {}
        return self.node("MatMulNBits", *operands, domain=MICROSOFT, **sizes)

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def constant(self, array: NDArray[Any]) -> str:
        name = f"constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name


def in_four_bits(weights: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Bytes of [rows, blocks, 16], and scales of [rows, blocks]."""
    blocks = weights.astype(np.float32).reshape(len(weights), -1, BLOCK)
    scales = np.maximum(np.abs(blocks).max(-1), 1e-12) / 7
    nibbles = (np.rint(blocks / scales[..., None]) + 8).astype(np.uint8)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales


def declared(name: str, element_type: int, *shape: int | str | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type, shape)
