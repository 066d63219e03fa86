import json

import pytest
import torch

from kimi_autotune.workload import Workload
from kimi_kernels.tuning import reload_tables
from kimi_triton.config import load_model_config


@pytest.fixture
def table_folder(tmp_path, monkeypatch):
    """An empty user's cache, which is forgotten after the test."""
    monkeypatch.setenv("KIMI_TRITON_CACHE", str(tmp_path / "tables"))
    reload_tables()
    yield tmp_path / "tables"
    reload_tables()


@pytest.fixture
def workload_of(tmp_path):
    def make(config, *operations, requests=1, tokens=1):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return Workload("tiny", load_model_config(tmp_path), torch.float32, 16, requests, tokens, operations)

    return make
