import argparse
import shlex

import pytest

from kimi_triton.errors import StartupError
from kimi_triton.settings import Settings


def parse(line):
    parser = argparse.ArgumentParser()
    Settings.add_arguments(parser)
    return Settings.from_arguments(parser.parse_args(shlex.split(line)))


def test_no_flags_give_the_defaults():
    assert parse("") == Settings(model="HuggingFaceTB/SmolLM2-135M-Instruct", block_size=64)


def test_the_model_is_positional_or_named():
    assert parse("a/b") == parse("--model a/b") == parse("a/b --model a/b") == Settings(model="a/b")
    with pytest.raises(StartupError, match="Two models"):
        parse("a/b --model c/d")


def test_every_flag_reaches_its_field():
    line = """m --dtype half --device cpu --max-model-len 2K --hf-overrides '{"a": {"b": 2}}' -tp 2
        --max-num-batched-tokens 7k --gpu-memory-utilization 0.5 --no-enable-prefix-caching
        --allowed-media-domains a b --seed 1024"""
    assert parse(line) == Settings(
        "m",
        dtype="half",
        device="cpu",
        max_model_len=2048,
        hf_overrides={"a": {"b": 2}},
        tensor_parallel_size=2,
        max_num_batched_tokens=7000,
        gpu_memory_utilization=0.5,
        enable_prefix_caching=False,
        allowed_media_domains=["a", "b"],
        seed=1024,
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "int8"),
        ("kernels", "cuda"),
        ("load_format", "pt"),
        ("hf_overrides", [1]),
        ("max_num_seqs", 10**12),
        ("max_model_len", 0),
        ("max_num_seqs", None),
        ("max_num_batched_tokens", 1.5),
        ("block_size", 24),
        ("block_size", 0),
        ("num_gpu_blocks_override", -1),
        ("gpu_memory_utilization", 90),
        ("seed", -1),
    ],
)
def test_a_bad_value_is_refused_with_its_flag(name, value):
    with pytest.raises(StartupError, match=f"--{name.replace('_', '-')} must"):
        Settings(**{name: value})


def test_overrides_that_are_not_json_are_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        parse("--hf-overrides {a}")
    assert "--hf-overrides: not valid JSON" in capsys.readouterr().err
