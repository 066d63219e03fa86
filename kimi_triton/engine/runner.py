"""Runs steps on the device. Nothing here waits for it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kimi_triton.engine.batching import BatchBuilder, Inputs, media_in
from kimi_triton.engine.messages import Media
from kimi_triton.engine.request import NO_ROW, Request
from kimi_triton.engine.sampler import Sampled, choose_tokens
from kimi_triton.engine.scheduler import Step
from kimi_triton.model import Model


@dataclass(frozen=True)
class Forward:
    """A forward pass that has been launched. It must be sampled before the next is."""

    step: Step
    inputs: Inputs
    logits: Tensor  # fp32 [sampled requests, vocabulary]


class Runner:
    def __init__(self, model: Model, caches: list[Tensor], builder: BatchBuilder) -> None:
        self.model = model
        self.caches = caches
        self._builder = builder
        # The embeddings of each image in which a prefill has stopped part-way.
        self._unfinished_media: dict[tuple[Request, Media], Tensor] = {}

    @torch.inference_mode()
    def forward(self, step: Step) -> Forward | None:
        """Launch the model. Returns None if the step leaves nothing to sample."""
        # Triton and events use the thread's current device, and any thread may be the caller.
        torch.get_device_module(self.model.device).set_device(self.model.device)
        inputs = self._builder.build(step, self._embed_media(step))
        hidden = self.model.forward(inputs.batch, self.caches)
        if not step.sampled:
            return None
        if inputs.sampled_tokens is not None:
            hidden = hidden.index_select(0, inputs.sampled_tokens)
        return Forward(step, inputs, self.model.logits(hidden))

    @torch.inference_mode()
    def sample(self, forward: Forward) -> Sampled:
        token_ids = choose_tokens(forward.logits, forward.inputs.draws)
        self._builder.keep_tokens(forward.inputs, token_ids)
        return Sampled(forward.step.sampled, forward.logits, token_ids)

    def _embed_media(self, step: Step) -> Tensor | None:
        """The embeddings of the step's placeholder tokens. An image is encoded when it is first reached."""
        held = {key: rows for key, rows in self._unfinished_media.items() if key[0].row != NO_ROW}
        self._unfinished_media = held
        spans = [(chunk.request, *span) for chunk in step.prefills for span in media_in(chunk)]
        if new := [(request, media) for request, media, _, _ in spans if (request, media) not in held]:
            held.update(zip(new, self.model.encode_media([media.frames for _, media in new]), strict=True))
        pieces = []
        for request, media, start, end in spans:
            pieces.append(held[request, media][start - media.start : end - media.start])
            if end == media.start + media.num_tokens:
                del held[request, media]
        return torch.cat(pieces) if pieces else None
