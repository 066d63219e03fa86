"""Log-probabilities against transformers, on seeded random checkpoints in the published layout."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kimi_kernels import reference
from kimi_triton.checkpoint import load_model
from kimi_triton.config import load_model_config
from tests.model.driver import Request, run_requests
from tests.support.checkpoints import (
    MEDIA_TOKEN_ID,
    random_tensors,
    tiny_deepseek,
    tiny_kimi,
    tiny_llama,
    tiny_qwen3,
    tiny_qwen3_moe,
    write_checkpoint,
)
from tests.support.reference_models import load_reference, reference_logprobs

TOLERANCE = 1e-3

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

FAMILIES = {"kimi": tiny_kimi(), "deepseek": tiny_deepseek(), "qwen3-moe": tiny_qwen3_moe()}
VARIANTS = {
    "moonlight": tiny_deepseek(
        q_lora_rank=None, attention_bias=True, num_attention_heads=3, n_group=1, topk_group=1
    ),
    "llama": tiny_llama(attention_bias=True, mlp_bias=True, num_key_value_heads=3, rope_scaling=LLAMA3),
}
# These differ from the above only in what the kernels are given, so one backend is enough.
SETTINGS = {
    "kimi-k2": tiny_kimi()["text_config"],
    "mla-bias": tiny_deepseek(attention_bias=True),
    "mla-yarn-amplitude": tiny_deepseek(rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}),
    "sigmoid-unnormalised": tiny_deepseek(norm_topk_prob=False, first_k_dense_replace=0),
    "softmax-unnormalised": tiny_qwen3_moe(norm_topk_prob=False, attention_bias=True),
    "sparse-step": tiny_qwen3_moe(num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3]),
    "qwen3-tied-yarn": tiny_qwen3(rope_scaling=YARN),
    "yarn-untruncated": tiny_qwen3(rope_scaling=YARN | {"truncate": False, "attention_factor": 0.9}),
    "linear-rope": tiny_llama(rope_scaling={"rope_type": "linear", "factor": 4.0}),
}


def text(length, seed):
    return np.random.default_rng(seed).integers(MEDIA_TOKEN_ID, size=length).tolist()


def clip(frames, height, width):
    return np.random.default_rng(height).integers(256, size=(frames, height, width, 3), dtype=np.uint8)


def text_requests():
    """Steps of prefills alone, of both kinds mixed (over an uneven prefix), and of decodes alone."""
    return [
        Request(text(23, 0), [17, 5, 1]),
        Request(text(7, 1), [5, 1, 1]),
        Request(text(4, 2), [0, 3, 1]),
    ]


def media_requests():
    """Two pictures that need padding, one of them across two steps, and a clip of three frames."""
    pads = [MEDIA_TOKEN_ID]
    return [
        Request(
            text(2, 0) + pads * 6 + text(1, 1) + pads + text(3, 2),
            [5, 7, 1],
            [clip(1, 40, 75), clip(1, 9, 20)],
        ),
        Request(text(1, 3) + pads * 2 + text(3, 4), [4, 1, 1], [clip(3, 56, 28)]),
    ]


def load(folder, ops, device, dtype=torch.float32):
    return load_model(folder, load_model_config(folder), ops, dtype, device)


def worst_error(model, folder, requests):
    theirs = load_reference(folder)
    expected = torch.cat([reference_logprobs(theirs, each.token_ids, each.clips) for each in requests])
    return (torch.cat(run_requests(model, requests)).cpu() - expected).abs().max().item()


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("kimi"), tiny_kimi())


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_text_matches(name, ops, device, tmp_path):
    folder = write_checkpoint(tmp_path, (FAMILIES | VARIANTS)[name])
    error = worst_error(load(folder, ops, device), folder, text_requests())
    print(f"\n{name}, {ops.NAME}: worst fp32 error {error:.0e}")
    assert error < TOLERANCE


@pytest.mark.parametrize("name", SETTINGS)
def test_config_keys_are_obeyed(name, device, tmp_path):
    folder = write_checkpoint(tmp_path, SETTINGS[name])
    assert worst_error(load(folder, reference, device), folder, text_requests()) < TOLERANCE


def test_images_and_clips_match(kimi, ops, device):
    assert worst_error(load(kimi, ops, device), kimi, media_requests()) < TOLERANCE


def test_an_image_larger_than_the_position_table_matches(kimi, device):
    request = Request([MEDIA_TOKEN_ID] * 30 + text(2, 0), [31, 1], [clip(1, 130, 168)])
    assert worst_error(load(kimi, reference, device), kimi, [request]) < TOLERANCE


@pytest.mark.parametrize("name", FAMILIES)
def test_bfloat16_is_as_accurate_as_in_transformers(name, ops, device, tmp_path):
    folder = write_checkpoint(tmp_path, FAMILIES[name])
    request = Request(text(128, 0), [24, 102, 1, 1])
    exact = reference_logprobs(load_reference(folder), request.token_ids)

    def median_error(logprobs):
        return (logprobs.cpu() - exact).square().mean(-1).sqrt().median().item()

    ours = median_error(run_requests(load(folder, ops, device, torch.bfloat16), [request])[0])
    theirs = median_error(reference_logprobs(load_reference(folder, torch.bfloat16), request.token_ids))
    print(f"\n{name}, {ops.NAME}: bf16 error ratio {ours / theirs:.2f}")
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize("name", FAMILIES)
def test_a_softmax_scale_7_percent_off_is_caught(name, device, tmp_path):
    folder = write_checkpoint(tmp_path, FAMILIES[name])
    config = load_model_config(folder)
    attention = replace(config.attention, softmax_scale=1.07 * config.attention.softmax_scale)
    model = load_model(folder, replace(config, attention=attention), reference, torch.float32, device)
    assert worst_error(model, folder, text_requests()) > 20 * TOLERANCE


@pytest.mark.parametrize("name", FAMILIES)
def test_a_swapped_rope_layout_is_caught(name, device, tmp_path):
    """Reordering the rotary columns of queries and keys alike changes only which columns turn together."""
    folder = write_checkpoint(tmp_path, FAMILIES[name])
    model = load(folder, reference, device)
    for layer in model.layers.values():
        attention = layer.self_attn
        if model.config.is_mla:
            queries = attention.q_b_proj.weight.unflatten(0, (-1, 192))[:, 128:]
            for rows in (queries, attention.qkv_a_proj.weight[None, -64:]):
                rows.copy_(torch.stack(rows.chunk(2, dim=1), dim=2).flatten(1, 2))
        else:
            queries_and_keys = attention.qkv_proj.weight.unflatten(0, (-1, 128))[: -attention.config.kv_heads]
            for rows in (queries_and_keys, attention.q_norm.weight[None], attention.k_norm.weight[None]):
                rows.copy_(torch.cat((rows[:, 0::2], rows[:, 1::2]), dim=1))
    assert worst_error(model, folder, [Request(text(1, 0), [1])]) < TOLERANCE  # position 0 is not turned
    assert worst_error(model, folder, text_requests()) > 20 * TOLERANCE


def test_every_bias_norm_and_expert_moves_the_result(kimi, device):
    """Otherwise the tests above could pass with one of them ignored."""
    model, requests = load(kimi, reference, device), media_requests() + text_requests()
    expected = torch.cat(run_requests(model, requests))
    experts = model.layers["1"].mlp.experts
    tensors = {name: tensor for name, tensor in model.named_parameters() if tensor.dim() == 1}
    tensors |= {f"expert {index}": scales for index, scales in enumerate(experts.down.scales)}
    assert len(tensors) == 6 + sum(each.dim() == 1 for each in random_tensors(tiny_kimi()).values())
    for name, tensor in tensors.items():
        kept = tensor.clone()
        tensor.fill_(1 if name.endswith("weight") else 0)
        assert (torch.cat(run_requests(model, requests)) - expected).abs().max() > 10 * TOLERANCE, name
        tensor.copy_(kept)
