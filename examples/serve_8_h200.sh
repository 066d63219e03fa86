#!/usr/bin/env bash
# Kimi-K2.5 on eight H200s. Usage: serve_8_h200.sh MODEL [more flags, such as --dry-run --device-memory 140]
model=${1:?give the checkpoint folder or moonshotai/Kimi-K2.5}
shift
exec python -m kimi_triton.serve "$model" --served-model-name kimi --host 0.0.0.0 --port 8000 --tensor-parallel-size 8 "$@"
