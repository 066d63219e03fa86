import logging

import pytest
import torch

from kimi_triton.engine.loop import Engine
from kimi_triton.engine.startup import GIB, count_pages
from kimi_triton.errors import StartupError
from kimi_triton.settings import Settings
from tests.support.checkpoints import tiny_llama, write_checkpoint

MIB = 1 << 20


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("llama"), tiny_llama()))


@pytest.mark.parametrize(
    ("device", "free", "settings", "pages"),
    [
        ("cuda", 10 * GIB, {}, 10240),
        ("cuda", 10 * GIB, {"max_model_len": 128, "max_num_seqs": 4}, 12),
        ("cpu", 10 * GIB, {}, 2048),
        ("cpu", GIB, {}, 512),
        ("cpu", 10 * GIB, {"max_model_len": 262144}, 4096),
        ("cpu", 10 * GIB, {"num_gpu_blocks_override": 5000}, 5000),
    ],
)
def test_the_size_of_the_cache(device, free, settings, pages):
    assert count_pages(Settings(**settings), 262144, MIB, free, torch.device(device)) == pages


@pytest.mark.parametrize(
    ("free", "settings", "message"),
    [
        (MIB - 1, {}, "no memory"),
        (2 * MIB, {"max_model_len": 129}, "129 exceeds the 128 tokens"),
        (2 * MIB, {"num_gpu_blocks_override": 3}, "3 pages .* 2 fit"),
    ],
)
def test_a_cache_that_does_not_fit_is_refused(free, settings, message):
    with pytest.raises(StartupError, match=message):
        count_pages(Settings(**settings), 262144, MIB, free, torch.device("cuda"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 2049}, "2049 exceeds the model's 2048"),
        ({"max_model_len": 65, "num_gpu_blocks_override": 1}, "65 exceeds the 64 tokens"),
        ({"device": "cuda:99"}, "cuda:99 is not available: this machine has cpu"),
        ({"hf_overrides": {"vocab_size": 10**11}}, "weights need"),
        ({"device": "gpu"}, "gpu is not available"),
    ],
)
def test_impossible_settings_are_refused_before_the_download(llama, monkeypatch, settings, message):
    monkeypatch.setattr("kimi_triton.engine.startup.resolve_model", lambda *_, **__: pytest.fail("fetched"))
    with pytest.raises(StartupError, match=message):
        Engine(Settings(model=llama, **settings))


@pytest.mark.parametrize(("dtype", "name"), [("auto", "float32"), ("half", "float16")])
def test_what_was_chosen_is_logged(llama, caplog, dtype, name):
    with caplog.at_level(logging.INFO):
        engine = Engine(Settings(model=llama, device="cpu", dtype=dtype, num_gpu_blocks_override=2))
    assert f"on cpu in {name}, with torch kernels" in caplog.text
    assert "limits a request to 128 of the model's 2048 tokens" in caplog.text
    assert engine.runner.caches[0].dtype == getattr(torch, name)
