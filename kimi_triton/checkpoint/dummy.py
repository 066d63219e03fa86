"""Seeded stand-in weights, for running a config whose checkpoint is not at hand."""

import torch
from torch import Tensor

from kimi_triton.model import Model
from kimi_triton.model.feed_forward import Experts

# Drawing a trillion numbers would take hours, so one run of them repeats. A prime length keeps rows distinct.
NOISE_LENGTH = 1_000_003
INT4_CODE_RMS = 4.6  # of uniform codes from -8 to 7


def fill_dummy(model: Model, seed: int) -> None:
    """Matrices that keep activations near unit size, norms of one and biases of zero."""
    generator = torch.Generator().manual_seed(seed)

    def fill_normal(tensor: Tensor, inputs: int) -> None:
        _repeat(torch.randn(min(NOISE_LENGTH, tensor.numel()), generator=generator) * inputs**-0.5, tensor)

    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.fill_(0 if name.endswith("bias") else 1)
        else:
            fill_normal(parameter, parameter[0].numel())
    for experts in (module for module in model.modules() if isinstance(module, Experts)):
        for weights in (experts.gate_up, experts.down):
            if weights.scales is None:
                fill_normal(weights.values, weights.columns)
            else:
                octets = torch.randint(256, (NOISE_LENGTH,), dtype=torch.uint8, generator=generator)
                _repeat(octets, weights.values.view(torch.uint8))
                weights.scales.fill_(weights.columns**-0.5 / INT4_CODE_RMS)


def _repeat(noise: Tensor, tensor: Tensor) -> None:
    flat, noise = tensor.view(-1), noise.to(tensor)
    rest = len(flat) % len(noise)
    flat[:rest] = noise[:rest]
    flat[rest:].view(-1, len(noise)).copy_(noise)
