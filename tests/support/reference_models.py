"""transformers' own models, loaded from our test checkpoints. Nothing here uses the code under test."""

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support.checkpoints import read_shards, write_shards


def unpack_int4(stored):
    """Replace each packed matrix by its exact fp32 values."""
    tensors = dict(stored)
    for name in [name.removesuffix("_packed") for name in stored if name.endswith("_packed")]:
        words, scale, shape = (tensors.pop(f"{name}_{part}") for part in ("packed", "scale", "shape"))
        codes = torch.stack([(words >> shift) & 15 for shift in range(0, 32, 4)], dim=-1).view(
            *shape.tolist()
        )
        tensors[name] = (codes - 8) * scale.float().repeat_interleave(32, dim=1)
    return tensors


def transformers_config(config):
    """Moonshot's keys in transformers' spelling, without quantisation."""
    text = dict(config.get("text_config", config))
    text.pop("quantization_config", None)
    if text["model_type"] == "kimi_k2":
        text["model_type"] = "deepseek_v3"
    if "vision_config" not in config:
        return text
    vision = config["vision_config"]
    return {
        "model_type": "kimi_k25",
        "text_config": text,
        "vision_config": {
            key.removeprefix("vt_").removeprefix("init_"): value
            for key, value in vision.items()
            if key.startswith(("vt_", "init_")) or key in ("patch_size", "merge_kernel_size")
        },
        "projection_hidden_size": vision["vt_hidden_size"],
        "image_token_id": config["media_placeholder_token_id"],
        "tie_word_embeddings": config["tie_word_embeddings"],
    }


def load_reference(folder, dtype=torch.float32):
    """The checkpoint in `folder`, dequantised, as transformers' model on the CPU."""
    config = transformers_config(json.loads((folder / "config.json").read_text()))
    has_vision = "vision_config" in config
    model_class = (
        transformers.Kimi_K25ForConditionalGeneration if has_vision else transformers.AutoModelForCausalLM
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(Path(scratch), unpack_int4(read_shards(folder)))
        (Path(scratch) / "config.json").write_text(json.dumps(config))
        model, report = model_class.from_pretrained(scratch, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def cut_patches(clip, patch=14, merge=2):
    """Return ([patches, 3, patch, patch], grid) for a uint8 clip: padded with black, then normalised."""
    _, height, width, _ = clip.shape
    padded = np.pad(clip, ((0, 0), (0, -height % (patch * merge)), (0, -width % (patch * merge)), (0, 0)))
    frames = torch.from_numpy(padded).permute(0, 3, 1, 2) / 127.5 - 1
    patches = frames.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
    return patches.flatten(0, 2), list(patches.shape[:3])


@torch.no_grad()
def reference_logprobs(model, token_ids, clips=()):
    """fp32 [tokens, vocabulary]: the distribution after each token, from one pass with no cache."""
    media = {}
    with ExitStack() as stack:
        if clips:
            patches, grids = zip(*map(cut_patches, clips), strict=True)
            # transformers 5.17 counts a clip's tokens as if its frames were not pooled, so only the tower sees them.
            pooled = torch.tensor([[1, *grid[1:]] for grid in grids])
            media = {"pixel_values": torch.cat(patches).to(model.dtype), "image_grid_thw": pooled}

            def with_frames(_, args, kwargs):
                return args, kwargs | {"grid_thw": torch.tensor(grids)}

            stack.enter_context(
                model.model.vision_tower.register_forward_pre_hook(with_frames, with_kwargs=True)
            )
        logits = model(input_ids=torch.tensor([token_ids]), use_cache=False, **media).logits
    return logits[0].float().log_softmax(-1)
