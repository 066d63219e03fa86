import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from kimi_triton.prompt import load_tokenizer


@pytest.fixture(scope="session")
def kimi_tokenizer(shared_data):
    return load_tokenizer(shared_data / "models/Kimi-K2.5")


@pytest.fixture(scope="session")
def kimi_vectors(shared_data):
    return json.loads((shared_data / "models/Kimi-K2.5/prompt_examples.assembled.json").read_bytes())


@pytest.fixture
def chatml_folder(tmp_path):
    """A byte-level tokenizer.json with Qwen3's kinds of added token, and a ChatML template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["the user and the assistant think in a café, 你好"], trainer)
    tokenizer.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>", "widget"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<s>", "chat_template": template})
    )
    return tmp_path
