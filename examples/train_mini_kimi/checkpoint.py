"""mini-kimi's files, in the keys, names and INT4 packing that Moonshot publishes."""

import base64
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from kimi_triton.prompt.tokenizer import KIMI_RESERVED_TOKENS

NUM_RANKS = 768
GROUP = 32  # INT4 weights per scale
VISION_HEADS = 2
# Offsets past the last rank, as in Kimi-K2.5.
MARKERS = {
    "[BOS]": 0,
    "[EOS]": 1,
    "<|im_end|>": 2,
    "<|im_user|>": 3,
    "<|im_assistant|>": 4,
    "<|im_system|>": 10,
    "<|tool_calls_section_begin|>": 11,
    "<|tool_calls_section_end|>": 12,
    "<|tool_call_begin|>": 13,
    "<|tool_call_argument_begin|>": 14,
    "<|tool_call_end|>": 15,
    "<|im_middle|>": 17,
    "<|media_begin|>": 18,
    "<|media_content|>": 19,
    "<|media_end|>": 20,
    "<|media_pad|>": 21,
    "<think>": 22,
    "</think>": 23,
    "[UNK]": 254,
    "[PAD]": 255,
}
MARKER_IDS = {marker: NUM_RANKS + offset for marker, offset in MARKERS.items()}
TOKEN_IDS = {f"{name}_token_id": MARKER_IDS[f"[{name.upper()}]"] for name in ("bos", "eos", "pad")}

TEXT_CONFIG: dict[str, Any] = TOKEN_IDS | {
    "model_type": "kimi_k2",
    "vocab_size": NUM_RANKS + KIMI_RESERVED_TOKENS,
    "hidden_size": 128,
    "hidden_act": "silu",
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 4096,
    "rope_theta": 50000.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 1024,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.827,
}
VISION_CONFIG: dict[str, Any] = {
    "patch_size": 14,
    "init_pos_emb_height": 8,
    "init_pos_emb_width": 8,
    "init_pos_emb_time": 4,
    "pos_emb_type": "divided_fixed",
    "vt_hidden_size": 72 * VISION_HEADS,
    "vt_intermediate_size": 128,
    "vt_num_attention_heads": VISION_HEADS,
    "vt_num_hidden_layers": 1,
    "video_attn_type": "spatial_temporal",
    "merge_kernel_size": [2, 2],
    "merge_type": "sd2_tpool",
    "mm_hidden_size": 72 * VISION_HEADS,
    "mm_projector_type": "patchmerger",
    "projector_hidden_act": "gelu",
    "projector_ln_eps": 1e-5,
    "text_hidden_size": TEXT_CONFIG["hidden_size"],
}
_INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": GROUP}
_QUANTIZATION_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4, "input_activations": None}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
}
# Small limits bring a photo of any size down to about 16 tokens, which is what the model was shown.
_MEDIA_CONFIG = {
    "patch_size": 14,
    "merge_kernel_size": 2,
    "in_patch_limit": 64,
    "patch_limit_on_one_side": 16,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "fixed_output_tokens": None,
    "in_patch_limit_each_frame": 64,
    "in_patch_limit_video": None,
    "max_num_frames_each_video": None,
    "sample_fps": 2.0,
    "temporal_merge_kernel_size": 4,
    "timestamp_mode": "hh:mm:ss.fff",
}
# From transformers' names to the published ones, applied in order.
_RENAMES = [
    (r"^model\.language_model", "language_model.model"),
    (r"^lm_head", "language_model.lm_head"),
    (r"^model\.vision_tower\.layers", "vision_tower.encoder.blocks"),
    (r"^model\.vision_tower\.final", "vision_tower.encoder.final"),
    (r"^model\.", ""),
    (r"\.(norm|fc)([12])\.", lambda match: f".{match[1]}{int(match[2]) - 1}."),
    (r"\.attn\.proj", ".wo"),
    (r"position_embeddings", "weight"),
    (r"\.in_proj", ".proj.0"),
    (r"\.out_proj", ".proj.2"),
]


def write_settings(folder: Path) -> None:
    added_tokens = {
        index: {"content": marker, "special": "tool_call" not in marker and "think" not in marker}
        for marker, index in MARKER_IDS.items()
    }
    files = {
        "config.json": {
            "architectures": ["KimiK25ForConditionalGeneration"],
            "model_type": "kimi_k25",
            "dtype": "bfloat16",
            "tie_word_embeddings": False,
            "media_placeholder_token_id": MARKER_IDS["<|media_pad|>"],
            **TOKEN_IDS,
            "text_config": TEXT_CONFIG | {"quantization_config": _QUANTIZATION_CONFIG},
            "vision_config": VISION_CONFIG,
        },
        "generation_config.json": {"eos_token_id": MARKER_IDS["<|im_end|>"]},
        "preprocessor_config.json": {"media_proc_cfg": _MEDIA_CONFIG},
        "tokenizer_config.json": {
            "tokenizer_class": "TikTokenTokenizer",
            **{f"{name}_token": f"[{name.upper()}]" for name in ("bos", "eos", "pad", "unk")},
            "added_tokens_decoder": added_tokens,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def write_vocabulary(folder: Path, words: Iterable[str]) -> None:
    """Every byte, then each word with its prefixes, so that merging left to right reaches it."""
    prefixes = {word.encode()[:end] for word in words for end in range(2, len(word.encode()) + 1)}
    tokens = [bytes([byte]) for byte in range(256)] + sorted(prefixes, key=lambda token: (len(token), token))
    if len(tokens) > NUM_RANKS:
        raise ValueError(f"The lessons need {len(tokens)} ranks: raise NUM_RANKS.")
    numbers = (token for number in range(10, 1000) if (token := str(number).encode()) not in prefixes)
    tokens += [next(numbers) for _ in range(NUM_RANKS - len(tokens))]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes in -7..7 as [..., groups, 32], and their bf16 scales as [..., groups, 1]."""
    groups = weight.unflatten(-1, (-1, GROUP))
    scale = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16()
    return (groups / scale).round(), scale


def _pack_int4(name: str, weight: Tensor) -> dict[str, Tensor]:
    codes, scale = quantize(weight)
    nibbles = (codes.long() + 8).view(len(weight), -1, 8)
    return {
        f"{name}.weight_packed": (nibbles << torch.arange(0, 32, 4)).sum(-1).int(),
        f"{name}.weight_scale": scale.squeeze(-1),
        f"{name}.weight_shape": torch.tensor(weight.shape, dtype=torch.int32),
    }


def _interleave_rope_pairs(rows: Tensor) -> Tensor:
    """transformers pairs row i of a vision head with row i + 36; as published, they are neighbours."""
    return rows.unflatten(0, (VISION_HEADS, 2, -1)).transpose(1, 2).flatten(0, 2)


def write_weights(folder: Path, state: dict[str, Tensor]) -> None:
    """`state` is the state dict of transformers' model."""
    for pattern, replacement in _RENAMES:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    tensors = {}
    for name, tensor in state.items():
        if ".mlp.experts." in name:
            stem, kind = name.rsplit(".", 1)
            parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            for expert, stacked in enumerate(tensor):
                for part, weight in zip(parts, stacked.chunk(len(parts)), strict=True):
                    tensors |= _pack_int4(f"{stem}.{expert}.{part}", weight)
        elif ".attn.q_proj" in name:
            query, key, value = (state[name.replace("q_proj", f"{part}_proj")] for part in "qkv")
            fused = torch.cat([_interleave_rope_pairs(query), _interleave_rope_pairs(key), value])
            tensors[name.replace("attn.q_proj", "wqkv")] = fused.bfloat16()
        elif ".attn." not in name:
            tensors[name] = tensor if name.endswith("e_score_correction_bias") else tensor.bfloat16()

    shard = "model-00001-of-000001.safetensors"
    save_file(tensors, folder / shard, metadata={"format": "pt"})
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": dict.fromkeys(sorted(tensors), shard),
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
