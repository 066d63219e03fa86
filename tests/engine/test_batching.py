import sys

import numpy as np
import torch

from kimi_triton.device import ALIGNMENT, Uploader
from kimi_triton.engine.batching import BatchBuilder
from kimi_triton.engine.messages import Media
from kimi_triton.engine.pages import PagePool
from kimi_triton.engine.request import Request
from kimi_triton.engine.scheduler import Scheduler


def test_a_mixed_batch_is_laid_out_as_documented(device):
    scheduler, builder = Scheduler(PagePool(16, 4), 3, 8), BatchBuilder(3, 32, 4, 3, device)
    image = Media(np.zeros((1, 1, 1, 3), np.uint8), start=3, num_tokens=4)
    scheduler.add(Request(0, [10, 11, 12], 32))
    scheduler.add(Request(1, list(range(20, 29)), 32, media=(image,)))
    scheduler.add(Request(2, list(range(30, 36)), 32))
    first = builder.build(scheduler.schedule(), torch.zeros(2, 1))
    assert first.batch.media.rows.tolist() == [6, 7]
    builder.keep_tokens(first, torch.tensor([99], dtype=torch.int32, device=device))

    inputs = builder.build(scheduler.schedule(), torch.zeros(2, 1))
    batch, prefills = inputs.batch, inputs.batch.prefills
    assert batch.token_ids.tolist() == [99, 25, 26, 27, 28, 30, 31, 32]
    assert batch.positions.tolist() == [3, 5, 6, 7, 8, 0, 1, 2]
    assert batch.slots.tolist() == [3, 9, 10, 11, 12, 16, 17, 18]
    assert batch.media.rows.tolist() == [1, 2]
    assert (batch.num_decode_tokens, batch.decodes.lengths.tolist()) == (1, [4])
    assert prefills.query_starts.tolist() == [0, 4, 7]
    assert prefills.lengths.tolist() == [9, 3]
    assert (prefills.page_table[0, :3].tolist(), prefills.page_table[1, :2].tolist()) == ([1, 2, 3], [4, 5])
    chunks = [(each.slots.tolist(), each.key_starts.tolist()) for each in prefills.prefix_chunks]
    assert chunks == [([4, 5, 6], [0, 3, 3]), ([7, 8], [0, 2, 2])]
    assert inputs.sampled_tokens.tolist() == [0, 4]


def decode_step_cost(device, context):
    """(calls made, bytes uploaded) by the second decode step of eight requests."""
    scheduler, builder = Scheduler(PagePool(1024, 64), 8, 65536), BatchBuilder(8, 8192, 64, 64, device)
    for request_id in range(8):
        scheduler.add(Request(request_id, [1] * context, 8192))
    for _ in range(2):
        builder.build(scheduler.schedule(), None)
    calls, uploads, upload = [], [], builder._upload
    builder._upload = lambda arrays: uploads.append(arrays) or upload(arrays)
    sys.setprofile(lambda *event: calls.append(None))
    try:
        step = scheduler.schedule()
        builder.build(step, None)
        scheduler.record(step, [1] * 8, [None] * 8)
    finally:
        sys.setprofile(None)
    (arrays,) = uploads
    return len(calls), sum(array.nbytes for array in arrays.values())


def test_the_hosts_work_for_a_decode_does_not_grow_with_context(device):
    assert decode_step_cost(device, 64) == decode_step_cost(device, 4096)


def test_uploads_keep_type_and_alignment_as_the_buffer_grows(device):
    upload = Uploader(device)
    for size in (0, 3, 100_001, 5):
        arrays = {str(kind): np.arange(size).astype(kind) for kind in (np.int32, np.int64, np.float32)}
        for name, tensor in upload(arrays).items():
            np.testing.assert_array_equal(tensor.cpu().numpy(), arrays[name], strict=True)
            assert tensor.data_ptr() % ALIGNMENT == 0
