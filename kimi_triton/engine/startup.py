"""From settings to a loaded model with its cache. What can be refused early is, before any download."""

import logging
import math

import torch

from kimi_kernels import BackendError, load_backend
from kimi_kernels.target import target_of
from kimi_kernels.tiles import LAST_BUCKET
from kimi_kernels.tuning import describe_tables
from kimi_triton.checkpoint import check_fits, load_model, resolve_model
from kimi_triton.config import ModelConfig
from kimi_triton.device import select_device, usable_memory
from kimi_triton.engine.batching import BatchBuilder
from kimi_triton.engine.limits import Limits
from kimi_triton.engine.runner import Runner
from kimi_triton.engine.self_check import check_kernels, check_sampler
from kimi_triton.errors import StartupError
from kimi_triton.settings import Settings

logger = logging.getLogger(__name__)

GIB = 1 << 30
CPU_CACHE_BYTES = 2 * GIB
INTERPRETED_PATCHES = 16  # the largest picture in a self-check on a CPU, where a real one takes minutes
MOST_SLOTS = 2**31 - 1  # slots are int32
# MLA expands this many steps' worth of cached tokens at once, so its workspace follows the token budget.
PREFIX_CHUNK_STEPS = 4


def start_runner(settings: Settings, config: ModelConfig) -> tuple[Runner, Limits]:
    asked_len, page_size = settings.max_model_len, settings.block_size
    if asked_len and asked_len > config.max_positions:
        raise StartupError(
            f"--max-model-len {asked_len} exceeds the model's {config.max_positions} positions."
        )
    if settings.num_gpu_blocks_override:
        _require_room(settings, settings.num_gpu_blocks_override)

    device = select_device(settings.device)
    try:
        ops = load_backend(settings.kernels, device)
    except BackendError as error:
        raise StartupError(str(error)) from None
    dtype_name = settings.dtype_name
    if dtype_name == "auto":  # most CPUs only emulate 16-bit arithmetic
        dtype_name = "float32" if device.type == "cpu" else config.dtype
    dtype = getattr(torch, dtype_name)
    interpreted = " (in Triton's interpreter, which is slow)" * (
        ops.NAME == "triton" and device.type == "cpu"
    )
    logger.info("Running on %s in %s, with %s kernels%s.", device, dtype_name, ops.NAME, interpreted)

    if ops.NAME == "triton":
        logger.info("%s", describe_tables(target_of(device)))

    share = settings.gpu_memory_utilization
    free_bytes = usable_memory(device, share)
    check_fits(config, ops, dtype, free_bytes)
    folder = resolve_model(settings.model, weights=settings.load_format != "dummy")
    model = load_model(folder, config, ops, dtype, device, settings.load_format, settings.seed, free_bytes)

    if device.type != "cpu" or settings.self_check:
        check_sampler(device)
        if ops.NAME == "triton":
            patches = INTERPRETED_PATCHES if device.type == "cpu" else LAST_BUCKET
            check_kernels(model, page_size, settings.max_num_seqs, settings.max_num_batched_tokens, patches)

    page_bytes = config.num_layers * math.prod(model.cache_shape(1, page_size)) * dtype.itemsize
    num_pages = count_pages(settings, config.max_positions, page_bytes, usable_memory(device, share), device)
    shape = model.cache_shape(num_pages, page_size)
    caches = [torch.empty(shape, dtype=dtype, device=device) for _ in range(config.num_layers)]
    num_slots = num_pages * page_size
    max_len = asked_len or min(config.max_positions, num_slots)
    logger.info("The cache holds %d tokens in %.2f GiB.", num_slots, num_pages * page_bytes / GIB)
    if not asked_len and max_len < config.max_positions:
        logger.warning(
            "The cache limits a request to %d of the model's %d tokens.", max_len, config.max_positions
        )

    prefix_chunk_len = PREFIX_CHUNK_STEPS * settings.max_num_batched_tokens if config.is_mla else None
    builder = BatchBuilder(settings.max_num_seqs, max_len, page_size, prefix_chunk_len, device)
    limits = Limits(max_len, config.vocab_size, num_pages, page_size, config.vision, config.media_token_id)
    return Runner(model, caches, builder), limits


def count_pages(
    settings: Settings, max_positions: int, page_bytes: int, free_bytes: int, device: torch.device
) -> int:
    """The cache's size, given the memory that the weights have left."""
    page_size = settings.block_size
    most = min(free_bytes // page_bytes, MOST_SLOTS // page_size)
    if override := settings.num_gpu_blocks_override:
        if override > most:
            message = f"--num-gpu-blocks-override asks for {override} pages of {page_bytes} bytes"
            raise StartupError(f"{message}, but {most} fit on {device}.")
        return override
    per_request = -(-(settings.max_model_len or max_positions) // page_size)
    num_pages = min(most, settings.max_num_seqs * (per_request + 1))  # admission keeps a spare page for each
    if device.type == "cpu":
        modest = min(CPU_CACHE_BYTES, free_bytes // 2) // page_bytes
        num_pages = min(num_pages, max(modest, per_request if settings.max_model_len else 1))
    if not num_pages:
        raise StartupError(f"The weights leave no memory on {device} for a cache page of {page_bytes} bytes.")
    _require_room(settings, num_pages)
    return num_pages


def _require_room(settings: Settings, num_pages: int) -> None:
    num_slots = num_pages * settings.block_size
    if settings.max_model_len and settings.max_model_len > num_slots:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} exceeds the {num_slots} tokens that the cache's "
            f"{num_pages} pages hold: lower it, or make the cache larger."
        )
