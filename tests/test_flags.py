"""vLLM's launch lines."""

import shlex

import pytest

from kimi_triton.flags import parse_flags
from kimi_triton.settings import Settings


def parse(line):
    arguments = parse_flags(shlex.split(line))
    return arguments, Settings.from_arguments(arguments)


def test_a_launch_line_for_kimi():
    arguments, settings = parse(
        "moonshotai/Kimi-K2.5 -tp 8 --mm-encoder-tp-mode data --trust-remote-code --tool-call-parser kimi_k2 "
        "--reasoning-parser kimi_k2 --enable-auto-tool-choice --served_model_name kimi_k2 --max_model_len=256K "
        "--additional-config '{\"a_b\": 1}' --api-key a_b c -O3 --seed -0"
    )
    assert (settings.model, settings.tensor_parallel_size, settings.max_model_len) == (
        "moonshotai/Kimi-K2.5",
        8,
        262144,
    )
    assert (arguments.served_model_name, arguments.api_key) == (["kimi_k2"], ["a_b", "c"])
    assert [note.split()[0] for note in arguments.notes] == [
        *("--trust-remote-code", "--tool-call-parser", "--reasoning-parser", "--enable-auto-tool-choice"),
        *("--additional-config", "-O"),
    ]


def test_dotted_keys_build_a_json_flag():
    _, settings = parse(
        "--hf_overrides '{\"a\": 1}' --hf-overrides.text_config.rope_theta=5.5 --hf-overrides.text_config.b x "
        "-cc.cudagraph_capture_sizes [1,2] --limit-mm-per-prompt.image 4"
    )
    assert settings.hf_overrides == {"a": 1, "text_config": {"rope_theta": 5.5, "b": "x"}}
    assert settings.compilation_config == {"cudagraph_capture_sizes": [1, 2]}
    assert settings.limit_mm_per_prompt == {"image": 4}


def test_the_key_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert (parse("")[0].api_key, parse("--api-key other")[0].api_key) == (["secret"], ["other"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--enable-lora", "unrecognized arguments: --enable-lora"),
        ("--max-model 5", "unrecognized arguments"),
        ("--api-key ''", "must not be empty"),
        ("--max-queue-length -1", "at least 0"),
        ("--port.a 1", "--port"),
        ('--default-chat-template-kwargs \'{"thinking": "no"}\'', "true or false"),
    ],
)
def test_a_bad_flag_is_an_error(capsys, line, cause):
    with pytest.raises(SystemExit):
        parse(line)
    assert cause in capsys.readouterr().err
