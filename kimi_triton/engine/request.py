"""The engine's record of one request."""

from dataclasses import dataclass, field

from kimi_triton.engine.messages import Media

NO_ROW = -1


@dataclass(slots=True, eq=False)
class Request:
    """Lengths count tokens from the start of the prompt, and are advanced when a step is scheduled:

    num_computed <= num_known <= max_len
    len(token_ids) <= num_known    (they differ by the tokens that the host has yet to read)
    """

    id: int
    token_ids: list[int]  # the prompt, then the reply as far as the host has read it
    max_len: int  # prompt and reply together
    stop_token_ids: frozenset[int] = frozenset()
    media: tuple[Media, ...] = ()
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0  # signed, 64 bits
    num_logprobs: int | None = None

    num_known: int = field(init=False)  # tokens that are given or sampled
    num_computed: int = 0  # tokens that are in the cache
    decoding: bool = False  # its next input is the token that the device last sampled for its row
    row: int = NO_ROW  # its place in the per-request tables, while it runs
    pages: list[int] = field(default_factory=list)
    finished: bool = False

    def __post_init__(self) -> None:
        self.num_known = len(self.token_ids)
