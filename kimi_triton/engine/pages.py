"""The cache's pages. A page is free or in one request's list, and `release` is its only way back."""

from kimi_triton.engine.request import Request


class PagePool:
    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        # A stack, so that a lightly loaded CPU never touches most of its cache.
        self._free = list(reversed(range(num_pages)))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def missing(self, request: Request, num_tokens: int) -> int:
        """How many more pages the request needs to hold `num_tokens`."""
        return -(-num_tokens // self.page_size) - len(request.pages)

    def grow(self, request: Request, count: int) -> None:
        request.pages.extend(self._free.pop() for _ in range(count))

    def release(self, request: Request) -> None:
        self._free.extend(reversed(request.pages))
        request.pages.clear()
