#!/usr/bin/env bash
# Kimi-K2.5 on sixteen Ascend NPUs. Usage: serve_16_ascend.sh MODEL [more flags, such as --dry-run --device-memory 64]
model=${1:?give the checkpoint folder}
shift
exec python -m kimi_triton.serve "$model" --served-model-name kimi --host 0.0.0.0 --port 8016 --tensor-parallel-size 16 --enable-expert-parallel --max-num-seqs 16 --max-model-len 16384 --max-num-batched-tokens 1024 --trust-remote-code --gpu-memory-utilization 0.85 --enable-prefix-caching --additional-config '{"ascend_scheduler_config":{"enabled":true,"enable_chunked_prefill":true},"torchair_graph_config":{"enabled":true}}' --compilation-config '{"cudagraph_capture_sizes":[1,2,4,8,16,32,64],"cudagraph_mode":"FULL_DECODE_ONLY"}' --kv-cache-dtype auto --seed 1024 "$@"
