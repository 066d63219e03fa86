"""Checks a checkpoint's headers against a model on the meta device, then fills a real one."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch
from safetensors import safe_open
from tqdm import tqdm

from kimi_kernels import Backend
from kimi_triton.checkpoint.dense import Target
from kimi_triton.checkpoint.dummy import fill_dummy
from kimi_triton.checkpoint.files import Stored, read_headers, some
from kimi_triton.checkpoint.names import expected_tensors, published_name, unused_prefixes
from kimi_triton.collectives import Groups
from kimi_triton.config import ModelConfig
from kimi_triton.errors import StartupError
from kimi_triton.model import Model

GIB = 1 << 30


def load_model(
    folder: Path,
    config: ModelConfig,
    ops: Backend,
    dtype: torch.dtype,
    device: torch.device | str,
    load_format: str = "auto",
    seed: int = 0,
    free_bytes: int | None = None,
    groups: Groups | None = None,
) -> Model:
    """Whatever headers can show to be wrong is a `StartupError` before any device memory is taken."""
    if load_format not in ("auto", "safetensors", "dummy"):
        raise StartupError(f"Unknown load format {load_format!r}: choose auto, safetensors or dummy.")
    if load_format == "dummy":
        check_fits(config, ops, dtype, free_bytes)
        model = Model(config, ops, dtype, device, groups)
        fill_dummy(model, seed)
        return model

    unused = unused_prefixes(config)
    stored = {name: each for name, each in read_headers(folder).items() if not name.startswith(unused)}
    config = _as_stored(config, stored)
    _check_headers(stored, expected_tensors(Model(config, ops, dtype, "meta")))
    check_fits(config, ops, dtype, free_bytes)
    model = Model(config, ops, dtype, device, groups)
    _fill(stored, expected_tensors(model))
    return model


def check_fits(config: ModelConfig, ops: Backend, dtype: torch.dtype, free_bytes: int | None) -> None:
    """Refuse weights that exceed `free_bytes`. It needs only the config, so it can precede a download."""
    if free_bytes is not None and (needed := Model(config, ops, dtype, "meta").num_bytes) > free_bytes:
        raise StartupError(
            f"The model's weights need {needed / GIB:.4g} GiB in {str(dtype).removeprefix('torch.')}, "
            f"but the device has {free_bytes / GIB:.4g} GiB free."
        )


def _as_stored(config: ModelConfig, stored: Mapping[str, Stored]) -> ModelConfig:
    """Files that hold a layer of unquantised experts, or a separate head, overrule the config."""

    def holds(path: str) -> bool:
        return published_name(config, path) in stored

    dense = {layer for layer in config.int4_layers if holds(f"layers.{layer}.mlp.experts.0.up_proj.weight")}
    tied = config.tied_embeddings and not holds("lm_head.weight")
    return replace(config, int4_layers=config.int4_layers - dense, tied_embeddings=tied)


def _check_headers(stored: Mapping[str, Stored], targets: Mapping[str, Target]) -> None:
    unexpected = [name for name in stored if name not in targets]
    if packed := [name for name in unexpected if name.endswith(".weight_packed")]:
        raise StartupError(
            f"The checkpoint packs {some(packed)}, but only routed experts that config.json declares "
            "can be quantised."
        )
    if missing := [name for name in targets if name not in stored]:
        raise StartupError(f"The checkpoint lacks tensor {some(missing)}.")
    if unexpected:
        raise StartupError(
            f"The checkpoint holds tensor {some(unexpected)}, for which the config has no place."
        )
    for name, target in targets.items():
        _, shape, dtype = stored[name]
        if shape != target.shape:
            raise StartupError(
                f"Tensor {name} has shape {list(shape)}, but the config gives {list(target.shape)}."
            )
        if dtype not in target.dtypes:
            raise StartupError(f"Tensor {name} is stored as {dtype}, not {' or '.join(target.dtypes)}.")


def _fill(stored: Mapping[str, Stored], targets: Mapping[str, Target]) -> None:
    """Read in stored order, with one file mapped and one tensor in hand at a time."""
    total = sum(math.prod(each.shape) for each in stored.values())
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(total=total, desc="Loading weights", bar_format=layout, mininterval=1) as progress:
        for file, names in groupby(stored, key=lambda name: stored[name].file):
            with safe_open(file, "pt") as shard:
                for name in names:
                    targets[name].write(shard.get_tensor(name))
                    progress.update(math.prod(stored[name].shape))
