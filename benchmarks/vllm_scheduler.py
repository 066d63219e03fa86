"""vLLM's scheduler and cache manager with no model behind them, as the peer in `host_time`. For vllm 0.35."""

import os
from collections.abc import Callable

from kimi_triton.settings import DEFAULT_MODEL

MOST_TOKENS = 8192


def vllm_step(prompts: list[list[int]], page_size: int) -> Callable[[], int]:
    """A function that schedules one step of decodes for these prompts and applies a made-up result."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    import torch
    from vllm import SamplingParams, config
    from vllm.utils.hashing import sha256
    from vllm.v1 import kv_cache_interface as caches
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

    num_pages = len(prompts) * MOST_TOKENS // page_size
    whole = config.VllmConfig(
        model_config=config.ModelConfig(DEFAULT_MODEL, dtype="float16", skip_tokenizer_init=True),
        cache_config=config.CacheConfig(block_size=page_size, enable_prefix_caching=True),
        scheduler_config=config.SchedulerConfig(
            max_num_seqs=len(prompts),
            max_num_batched_tokens=1 << 18,
            max_model_len=MOST_TOKENS,
            is_encoder_decoder=False,
            async_scheduling=False,
        ),
        device_config=config.DeviceConfig("cpu"),
    )
    whole.cache_config.num_gpu_blocks = num_pages
    page = caches.AttentionSpec(block_size=page_size, num_kv_heads=1, head_size=64, dtype=torch.float16)
    manager = caches.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    group = caches.KVCacheGroup.from_layers({"layer": caches.KVCacheLayerConfig(manager, page)})
    layout = caches.KVCacheConfig(
        num_pages, [], [group], hash_block_size=page_size, cache_hit_alignment_tokens=page_size
    )
    layout.needs_kv_cache_zeroing = False
    scheduler = Scheduler(whole, layout, StructuredOutputManager(whole), block_size=page_size)
    kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(page_size, sha256)
    for index, token_ids in enumerate(prompts):
        params = SamplingParams(max_tokens=2048, ignore_eos=True)
        scheduler.add_request(Request(str(index), token_ids, params, None, block_hasher=hasher))

    def step() -> int:
        plan = scheduler.schedule()
        names = list(plan.num_scheduled_tokens)
        requests = (scheduler.requests[name] for name in names)
        drawn = [[1] * (each.num_computed_tokens >= each.num_prompt_tokens) for each in requests]
        scheduler.update_from_output(plan, ModelRunnerOutput(names, sampled_token_ids=drawn))
        return plan.total_num_scheduled_tokens

    while step() != len(prompts):
        pass
    return step
