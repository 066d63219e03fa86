"""How the engine is run: the keyword arguments of `LLM` and the flags of the server, spelled as vLLM's."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from kimi_triton.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_MULTIPLE = 16  # the smallest tile of keys that an attention kernel reads from one page
MOST_SEQS = 65_536  # each has a row of the page table, which is indexed in 32 bits

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_CHOICES = {
    "dtype": ("auto", "bfloat16", "float16", "float32", *_DTYPE_ALIASES),
    "kernels": ("auto", "triton", "torch"),
    "load_format": ("auto", "safetensors", "dummy"),
}
_COUNTS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size", "num_gpu_blocks_override")


def _setting(default: Any, parse: Any, description: str) -> Any:
    return field(default=default, metadata={"type": parse, "help": description})


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None


@dataclass(frozen=True)
class Settings:
    model: str = DEFAULT_MODEL
    dtype: str = _setting("auto", str, "auto is the checkpoint's type on an accelerator and float32 on a CPU")
    device: str = _setting("auto", str, "cpu, cuda, cuda:1, npu, ...; auto is the accelerator, if any")
    kernels: str = _setting("auto", str, "auto is triton on an accelerator and torch on a CPU")
    load_format: str = _setting("auto", str, "dummy draws random weights in place of the checkpoint's")
    hf_overrides: Mapping[str, Any] | None = _setting(None, _json, "a JSON object laid over config.json")
    max_model_len: int | None = _setting(
        None, int, "tokens per request, prompt and reply together (default: what model and cache allow)"
    )
    max_num_seqs: int = _setting(256, int, "requests that run at once")
    max_num_batched_tokens: int = _setting(2048, int, "tokens computed in one step")
    block_size: int = _setting(64, int, f"tokens in a cache page, a multiple of {PAGE_MULTIPLE}")
    num_gpu_blocks_override: int | None = _setting(None, int, "cache pages (default: from free memory)")
    gpu_memory_utilization: float = _setting(0.9, float, "the share of an accelerator's memory to use")
    seed: int = _setting(0, int, "seeds dummy weights, and requests that bring no seed of their own")
    self_check: bool = _setting(
        False, bool, "run the start-up self-check on a CPU too; accelerators always do"
    )

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise StartupError(f"{_flag(name)} must be one of {', '.join(choices)}, not {value!r}.")
        for name in _COUNTS:
            value = getattr(self, name)
            unset = value is None and getattr(Settings, name) is None
            if not unset and (type(value) is not int or value < 1):
                raise StartupError(f"{_flag(name)} must be a positive integer, not {value!r}.")
        if self.max_num_seqs > MOST_SEQS:
            raise StartupError(f"--max-num-seqs must be at most {MOST_SEQS}, not {self.max_num_seqs}.")
        if self.block_size % PAGE_MULTIPLE:
            raise StartupError(f"--block-size must be a multiple of {PAGE_MULTIPLE}, not {self.block_size}.")
        share = self.gpu_memory_utilization
        if not isinstance(share, int | float) or not 0 < share <= 1:
            raise StartupError(f"--gpu-memory-utilization must be above 0 and at most 1, not {share!r}.")
        if type(self.seed) is not int or not 0 <= self.seed < 2**63:
            raise StartupError(f"--seed must be an integer from 0 to 2**63 - 1, not {self.seed!r}.")
        if not isinstance(self.hf_overrides, Mapping | None):
            raise StartupError(f"--hf-overrides must be a JSON object, not {self.hf_overrides!r}.")

    @property
    def dtype_name(self) -> str:
        """`dtype` under torch's name for it, or "auto"."""
        return _DTYPE_ALIASES.get(self.dtype, self.dtype)

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("model and engine")
        model_help = f"a checkpoint folder or a hub id (default: {DEFAULT_MODEL})"
        group.add_argument("positional_model", nargs="?", metavar="MODEL", help=model_help)
        group.add_argument("--model", help="the same as MODEL")
        for setting in fields(cls):
            if setting.metadata.get("type") is bool:
                switch, description = argparse.BooleanOptionalAction, setting.metadata["help"]
                group.add_argument(
                    _flag(setting.name), action=switch, default=setting.default, help=description
                )
            elif setting.metadata:
                shown_default = "" if setting.default is None else f" (default: {setting.default})"
                group.add_argument(
                    _flag(setting.name),
                    type=setting.metadata["type"],
                    default=setting.default,
                    choices=_CHOICES.get(setting.name),
                    help=setting.metadata["help"] + shown_default,
                )

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> "Settings":
        positional, named = arguments.positional_model, arguments.model
        if positional and named and positional != named:
            raise StartupError(f"Two models were given, {positional!r} and --model {named!r}: give one.")
        values = {each.name: getattr(arguments, each.name) for each in fields(cls) if each.metadata}
        return cls(model=positional or named or DEFAULT_MODEL, **values)
