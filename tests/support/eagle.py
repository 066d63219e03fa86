"""Random EAGLE-3 drafts in the published layout, and their arithmetic in plain PyTorch with no cache."""

import json
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

MINI_DRAFT = Path(__file__).parents[2] / "examples" / "mini-kimi-eagle3"
YARN = {
    "type": "yarn",
    "factor": 64.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 1.0,
    "beta_slow": 0.1,
}
COMMON = {
    "hidden_size": 96,
    "vocab_size": 512,
    "num_hidden_layers": 1,
    "intermediate_size": 112,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,  # the length it was trained at, which does not limit it
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
LLAMA = COMMON | {"model_type": "llama", "num_key_value_heads": 2, "head_dim": 128}
MLA = COMMON | {
    "model_type": "kimi_k2",
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def draft_tensors(config, own=("embed_tokens", "lm_head"), num_inputs=3):
    hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["intermediate_size"]
    vocabulary = config.get("draft_vocab_size", config["vocab_size"])
    if config["model_type"] == "llama":
        keys = config["num_key_value_heads"] * 128, 2 * hidden
        attention = {"q_proj": (heads * 128, 2 * hidden), "k_proj": keys, "v_proj": keys}
    else:
        attention = {
            "q_a_proj": (32, 2 * hidden),
            "q_a_layernorm": (32,),
            "q_b_proj": (heads * 192, 32),
            "kv_a_proj_with_mqa": (576, 2 * hidden),
            "kv_a_layernorm": (512,),
            "kv_b_proj": (heads * 256, 512),
        }
    layer = {f"self_attn.{name}": shape for name, shape in attention.items()}
    layer |= dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (hidden,))
    layer |= {
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    layer["self_attn.o_proj"] = hidden, heads * 128
    optional = {"embed_tokens": (config["vocab_size"], hidden), "lm_head": (vocabulary, hidden)}
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()} | {
        name: optional[name] for name in own
    }
    shapes |= {"fc": (hidden, num_inputs * hidden), "norm": (hidden,)}
    shapes |= {f"fc_norm.{index}": (hidden,) for index in range(num_inputs) if config.get("fc_norm")}

    generator, tensors = torch.Generator().manual_seed(1), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        tensors[f"{name}.weight"] = (
            1 + 0.3 * noise if len(shape) == 1 else noise * shape[1] ** -0.5
        ).bfloat16()
    if vocabulary < config["vocab_size"]:
        kept = torch.randperm(config["vocab_size"], generator=generator)[:vocabulary].sort().values
        tensors["d2t"] = kept - torch.arange(vocabulary)
        tensors["t2d"] = torch.isin(torch.arange(config["vocab_size"]), kept)
    return tensors


def write_draft(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class PlainEagle:
    """`tensors` must have an embedding and a head."""

    def __init__(self, config, tensors):
        self.config, self.d2t = config, tensors.get("d2t")
        self.weights = {
            name.removeprefix("midlayer.").removeprefix("self_attn.").removesuffix(".weight"): each.float()
            for name, each in tensors.items()
        }

    def draft(self, streams, token_ids, count):
        """Return (logits, target ids) of `count` drafts. `streams` cover every token but the last."""
        if self.config.get("fc_norm"):
            streams = [self.norm(f"fc_norm.{index}", each) for index, each in enumerate(streams)]
        states, token_ids, all_logits = self.linear("fc", torch.cat(streams, -1)), list(token_ids[1:]), []
        for _ in range(count):
            state = self.layer(self.weights["embed_tokens"][token_ids], states)[-1:]
            normed = self.norm("norm", state)
            all_logits.append(self.linear("lm_head", normed)[0])
            best = int(all_logits[-1].argmax())
            token_ids.append(best if self.d2t is None else best + int(self.d2t[best]))
            states = torch.cat((states, normed if self.config.get("norm_output") else state))
        return torch.stack(all_logits), token_ids[-count:]

    def layer(self, embeddings, states):
        x = torch.cat((self.norm("input_layernorm", embeddings), self.norm("hidden_norm", states)), -1)
        query, key, value, scale = self.llama(x) if self.config["model_type"] == "llama" else self.mla(x)
        attended = F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=True
        )
        states = states + self.linear("o_proj", attended.transpose(0, 1).flatten(1))
        x = self.norm("post_attention_layernorm", states)
        gated = F.silu(self.linear("mlp.gate_proj", x)) * self.linear("mlp.up_proj", x)
        return states + self.linear("mlp.down_proj", gated)

    def llama(self, x):
        def turned(heads):
            pairs = torch.complex(*heads.chunk(2, -1)) * self.turns(len(x), 128)
            return torch.cat((pairs.real, pairs.imag), -1)

        query, key, value = (by_head(self.linear(f"{each}_proj", x), 128) for each in "qkv")
        return turned(query), turned(key), value, 128**-0.5

    def mla(self, x):
        def turned(heads):
            pairs = torch.complex(heads[..., 0::2], heads[..., 1::2]) * self.turns(len(x), 64)
            return torch.view_as_real(pairs).flatten(-2)

        query = by_head(
            self.linear("q_b_proj", self.norm("q_a_layernorm", self.linear("q_a_proj", x), 1e-6)), 192
        )
        latent, rotary_key = self.linear("kv_a_proj_with_mqa", x).split([512, 64], -1)
        key, value = by_head(self.linear("kv_b_proj", self.norm("kv_a_layernorm", latent, 1e-6)), 256).chunk(
            2, -1
        )
        query = torch.cat((query[..., :128], turned(query[..., 128:])), -1)
        key = torch.cat((key, turned(rotary_key).expand(len(key), -1, -1)), -1)
        return query, key, value, 192**-0.5 * (1 + 0.1 * math.log(YARN["factor"])) ** 2

    def turns(self, length, width):
        """YaRN, as unit complex numbers [positions, pairs]."""
        base, pairs = self.config["rope_theta"], torch.arange(width // 2)
        trained = YARN["original_max_position_embeddings"]
        low, high = (
            width / 2 * math.log(trained / (YARN[key] * math.tau), base) for key in ("beta_fast", "beta_slow")
        )
        slowed = ((pairs - math.floor(low)) / (math.ceil(high) - math.floor(low))).clamp(0, 1)
        frequencies = base ** (-2 * pairs / width) * (1 - slowed + slowed / YARN["factor"])
        return torch.exp(1j * torch.arange(length)[:, None] * frequencies)

    def linear(self, name, x):
        return x @ self.weights[name].T

    def norm(self, name, x, eps=None):
        return (
            x
            * (x.square().mean(-1, keepdim=True) + (eps or self.config["rms_norm_eps"])).rsqrt()
            * self.weights[name]
        )


def by_head(x, width):
    return x.unflatten(1, (-1, width)).transpose(0, 1)
