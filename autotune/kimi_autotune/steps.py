"""Representative steps of a model, and the kernel calls that they make."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kimi_autotune.workload import Step, Workload
from kimi_kernels import Backend
from kimi_kernels.calls import Call, intercept
from kimi_kernels.tiles import Launch, record_launches
from kimi_triton.checkpoint import load_model
from kimi_triton.device import usable_memory
from kimi_triton.model import Model
from kimi_triton.model.rehearsal import distinct_layers, made_up_clip, made_up_step


def decode_step(requests: int, context: int) -> Step:
    return Step(f"decode {requests} x {context}", decodes=(context,) * requests)


def prefill_step(tokens: int, cached: int = 0) -> Step:
    return Step(f"prefill {tokens}" + f" after {cached}" * bool(cached), prefill=(cached, tokens))


def image_step(patches: int) -> Step:
    return Step(f"image of {patches} patches", patches=patches)


@dataclass(frozen=True)
class Case:
    label: str
    call: Call
    repeats: int = 1  # how often the whole model makes this call in the step


def build_model(workload: Workload, ops: Backend, device: torch.device) -> Model:
    """One of each kind of layer, with dummy weights."""
    config = distinct_layers(workload.config)
    if device.type == "meta":
        return Model(config, ops, workload.dtype, device)
    free_bytes = usable_memory(device, 1.0)
    return load_model(Path(), config, ops, workload.dtype, device, "dummy", free_bytes=free_bytes)


def launches_of(call: Call) -> list[Launch]:
    with record_launches(run=False) as launches:
        call()
    return launches


def cases_of(model: Model, workload: Workload, step: Step) -> list[Case]:
    """The step's distinct calls, with their real arguments."""
    calls: list[Call] = []

    def note(call: Call) -> Any:
        calls.append(call)
        return call()

    with record_launches(run=model.device.type != "meta"), intercept(model.ops, note):
        if step.patches:
            model.encode_media([made_up_clip(model, step.patches)])
        else:
            model(
                *made_up_step(model, workload.page_size, step.decodes, [step.prefill] if step.prefill else [])
            )

    # The short model's last layer stands for all that were left out.
    full, short = workload.config, model.config
    left_out = (
        full.vision.num_layers - 1 if step.patches and full.vision else full.num_layers - short.num_layers
    )
    norms = [index for index, call in enumerate(calls) if call.name in ("rms_norm", "layer_norm")]
    last_layer = range(norms[0], norms[2]) if step.patches else range(norms[-3], norms[-1])
    cases: dict[tuple, Case] = {}
    for index, call in enumerate(calls):
        key = tuple((launch.variant, launch.problem) for launch in launches_of(call))
        earlier = cases[key].repeats if key in cases else 0
        cases[key] = Case(step.label, call, earlier + 1 + left_out * (index in last_layer))
    return list(cases.values())


def routed_only(call: Call, even: bool) -> Call:
    """A `moe` call without its shared expert. Each token picks at random, or all experts get an equal share."""
    (tokens, top_k), experts = call.arguments["ids"].shape, call.arguments["down"].num_experts
    generator = torch.Generator().manual_seed(0)
    if even:
        ids = torch.randperm(experts, generator=generator)[torch.arange(tokens * top_k) % experts].view(
            tokens, top_k
        )
    else:
        ids = torch.rand(tokens, experts, generator=generator).topk(top_k).indices
    device = call.arguments["ids"].device
    ids = ids.int().to("cpu" if device.type == "meta" else device)
    return replace(call, arguments=call.arguments | {"ids": ids, "shared": None})
