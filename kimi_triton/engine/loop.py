"""The continuous-batching loop."""

import logging
import random

from kimi_triton.checkpoint import resolve_model
from kimi_triton.config import load_model_config
from kimi_triton.engine.messages import Delta, Prompt
from kimi_triton.engine.pages import PagePool
from kimi_triton.engine.params import SamplingParams
from kimi_triton.engine.request import Request
from kimi_triton.engine.sampler import Sampled
from kimi_triton.engine.scheduler import Scheduler, Step
from kimi_triton.engine.startup import start_runner
from kimi_triton.settings import Settings

logger = logging.getLogger(__name__)

# The sampling rules that generation_config.json can name and this engine lacks, with the values that are off.
_ABSENT_RULES = {"top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,)}


class Engine:
    """A loaded model and its requests, to be driven from one thread."""

    def __init__(self, settings: Settings) -> None:
        self.folder = resolve_model(settings.model, weights=False)
        self.config = load_model_config(self.folder, settings.hf_overrides)
        self.runner, self.limits = start_runner(settings, self.config)
        pool = PagePool(self.limits.num_pages, self.limits.page_size)
        self.scheduler = Scheduler(pool, settings.max_num_seqs, settings.max_num_batched_tokens)
        self._seeds = random.Random(settings.seed)
        self._unread: tuple[Step, Sampled] | None = None
        for name, off in _ABSENT_RULES.items():
            if (value := self.config.generation_defaults.get(name, off[0])) not in off:
                logger.warning("generation_config.json sets %s to %s, which is not applied.", name, value)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.requests)

    def add(self, request_id: int, prompt: Prompt, params: SamplingParams) -> None:
        """Queue a request, or raise `RequestError`."""
        self.limits.check(prompt, params)
        defaults, length = self.config.generation_defaults, len(prompt.token_ids)
        eos_token_ids = () if params.ignore_eos else self.config.eos_token_ids
        seed = self._seeds.getrandbits(64) if params.seed is None else int(params.seed)
        request = Request(
            request_id,
            token_ids=list(prompt.token_ids),
            max_len=self.limits.max_model_len if params.max_tokens is None else length + params.max_tokens,
            stop_token_ids=frozenset((*params.stop_token_ids, *eos_token_ids)),
            media=prompt.media,
            temperature=defaults.get("temperature", 1) if params.temperature is None else params.temperature,
            top_p=defaults.get("top_p", 1) if params.top_p is None else params.top_p,
            seed=(seed + 2**63) % 2**64 - 2**63,
            num_logprobs=params.logprobs,
        )
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        """Free a request's pages at once. It gets no further delta."""
        self.scheduler.abort(request_id)

    def step(self) -> list[Delta]:
        """Launch the next step, and return what the previous one added to each request.

        The device works on the new forward pass while the host waits for the old tokens and records them.
        """
        step = self.scheduler.schedule()
        forward = self.runner.forward(step) if step else None
        unread, self._unread = self._unread, None
        deltas = self.scheduler.record(unread[0], *unread[1].read()) if unread else []
        if forward and self.busy:
            self._unread = (step, self.runner.sample(forward))
        return deltas
