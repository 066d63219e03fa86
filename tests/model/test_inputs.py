import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kimi_triton.config import load_model_config
from kimi_triton.model.rotary import text_table
from tests.model.driver import make_batch, poisoned_caches
from tests.model.test_parity import clip, load
from tests.support.checkpoints import KIMI_CONFIG, tiny_kimi, write_checkpoint
from tests.support.reference_models import transformers_config


@pytest.fixture
def model(ops, device, tmp_path):
    return load(write_checkpoint(tmp_path, tiny_kimi()), ops, device)


def test_a_padding_row_changes_neither_the_cache_nor_the_live_row(model):
    plain_caches, padded_caches = poisoned_caches(model, 2), poisoned_caches(model, 2)
    plain = model(make_batch({0: range(1)}, [7], model.device), plain_caches)
    batch = make_batch({0: range(1), 1: range(-1, 0)}, [7, 0], model.device)
    batch.slots[1], batch.positions[1] = -1, 0
    padded = model(replace(batch, num_live=batch.slots.new_ones(1)), padded_caches)
    torch.testing.assert_close(padded[:1], plain)
    torch.testing.assert_close(padded_caches, plain_caches, equal_nan=True)


def test_a_strided_clip_is_encoded_like_its_copy(model):
    mirrored = clip(1, 20, 30)[:, :, ::-1]
    torch.testing.assert_close(*model.encode_media([mirrored, mirrored.copy()]))


def test_malformed_clips_are_refused(model):
    picture = clip(1, 28, 28)
    for bad in (picture[0], picture[..., :2], picture[:, :0], picture.astype(np.float32), clip(5, 28, 28)):
        with pytest.raises(ValueError, match="uint8 \\[1 to 4 frames"):
            model.encode_media([bad])


def test_the_rotary_table_agrees_with_transformers_over_kimis_whole_context():
    config = load_model_config(KIMI_CONFIG)
    text = transformers_config(json.loads((KIMI_CONFIG / "config.json").read_text()))["text_config"]
    frequencies, amplitude = ROPE_INIT_FUNCTIONS["yarn"](AutoConfig.for_model(**text))
    angles = torch.arange(262144.0)[:, None] * frequencies
    expected = amplitude * torch.stack((angles.cos(), angles.sin()), dim=1)
    assert (text_table(config.rope, config.max_positions, torch.device("cpu")) - expected).abs().max() < 1e-3
