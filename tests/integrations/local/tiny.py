"""A real model of the default's architecture, with random weights and one token for each byte.

It loads at once and knows nothing, so whatever is well formed in its replies is our doing.
"""

import json

import numpy as np

WINDOW = 16384
SPECIAL = ["<|im_start|>", "<|im_end|>"]
# Like Qwen3's, the template thinks unless told not to. Here that is an error.
TEMPLATE = (
    "{% if enable_thinking is not false %}{{ raise_exception('thinking is on') }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def model_files(layers=1, width=32):
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": 258,
        "hidden_size": width,
        "intermediate_size": width,
        "head_dim": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "hidden_act": "silu",
        "max_position_embeddings": WINDOW,
        "max_window_layers": layers,
        "use_sliding_window": False,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
    }
    settings = {
        "config.json": config,
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"},
    }
    files = {name: json.dumps(value).encode() for name, value in settings.items()}
    return files | {"model.safetensors": weights(layers, width)}


def save(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def tokenizer():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = map(chr, [*visible, *range(256, 512 - len(visible))])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "added_tokens": [
            {"id": id, "content": text, "special": True, **flags}
            for id, text in enumerate(SPECIAL, 256)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {c: id for id, c in enumerate(alphabet)}, "merges": []},
    }


def weights(layers, width):
    random = np.random.default_rng(0).normal
    head = random(size=(258, width))
    head[94:] = 0  # Left free, it writes visible ASCII and never ends.
    tensors = {
        "lm_head": head,
        "model.embed_tokens": random(size=(258, width)),
        "model.norm": np.ones(width),
    }
    norms = ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"]
    matrices = [f"self_attn.{x}_proj" for x in "qkvo"]
    matrices += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    for layer in range(layers):
        tensors |= {f"model.layers.{layer}.{x}": np.ones(width) for x in norms}
        tensors |= {f"model.layers.{layer}.{x}": random(0, 0.1, (width, width)) for x in matrices}

    index, data = {}, bytearray()
    for name, values in tensors.items():
        span = [len(data), len(data) + 4 * values.size]
        index[f"{name}.weight"] = {"dtype": "F32", "shape": values.shape, "data_offsets": span}
        data += values.astype("<f4").tobytes()
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + data
