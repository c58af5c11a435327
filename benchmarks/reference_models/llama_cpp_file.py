"""A Llama checkpoint in llama.cpp's format, with 4-bit weights in blocks of 32 and no tokenizer."""

from pathlib import Path

import numpy as np

from reference_models.llama import read_checkpoint

NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{kind}_proj": f"attn_{kind}" for kind in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{kind}_proj": f"ffn_{kind}" for kind in ("gate", "up", "down")},
}


def write_gguf(repo: str, path: Path) -> None:
    import gguf

    (config, weights), four_bits = read_checkpoint(repo), gguf.GGMLQuantizationType.Q4_0
    writer = gguf.GGUFWriter(unfinished := path.with_suffix(".part"), "llama")
    for add, key in (
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_vocab_size, "vocab_size"),
    ):
        add(config[key])
    writer.add_tokenizer_model("none")
    pairs = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, stored in weights.items():
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        array = stored.astype(np.float32)
        if name.endswith(("attn_q.weight", "attn_k.weight")):  # llama.cpp rotates neighbours
            array = array.reshape(-1, 2, pairs, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 1:
            writer.add_tensor(name, array)
        else:
            writer.add_tensor(name, gguf.quantize(array, four_bits), raw_dtype=four_bits)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(path)
