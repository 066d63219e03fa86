"""The device's side of `BatchBuilder`: from a step's arrays to the model's `Batch`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kimi_kernels import plan_decode
from kimi_triton.engine.scheduling.sizes import Sizes
from kimi_triton.model.batch import Batch, Prefills, PrefixChunk


class RequestTables:
    """What the device keeps of each running request. The addresses never change, so graphs can read them."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self._sizes = sizes
        self.pages = torch.zeros(sizes.num_rows + 1, sizes.table_width, dtype=torch.int32, device=device)
        self.last_tokens = torch.zeros(sizes.num_rows + 1, dtype=torch.int32, device=device)

    def add_pages(self, tensors: Mapping[str, Tensor]) -> None:
        if "new_pages" in tensors:
            self.pages.view(-1)[tensors["new_page_places"]] = tensors["new_pages"]

    def batch(self, tensors: Mapping[str, Tensor], decode_width: int) -> Batch:
        rows, decodes = tensors["decode_rows"], None
        if len(rows):
            if self._sizes.overlap:
                torch.index_select(self.last_tokens, 0, rows, out=tensors["token_ids"][: len(rows)])
            page_table = self.pages.index_select(0, rows)
            decodes = plan_decode(page_table, tensors["decode_lengths"], self._sizes.page_size)
        return Batch(
            token_ids=tensors["token_ids"],
            positions=tensors["positions"],
            slots=tensors["slots"],
            num_decode_tokens=len(rows) * decode_width,
            decodes=decodes,
            prefills=self._prefills(tensors) if "prefill_rows" in tensors else None,
            num_live=tensors.get("num_live"),
        )

    def _prefills(self, tensors: Mapping[str, Tensor]) -> Prefills:
        num_chunks = sum(name.startswith("prefix_slots.") for name in tensors)
        return Prefills(
            query_starts=tensors["query_starts"],
            page_table=self.pages.index_select(0, tensors["prefill_rows"]),
            lengths=tensors["prefill_lengths"],
            prefix_chunks=tuple(
                PrefixChunk(tensors[f"prefix_slots.{index}"], tensors[f"prefix_starts.{index}"])
                for index in range(num_chunks)
            ),
        )
