import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import numpy as np
import pytest

from kimi_triton.engine.channel import Receiver, Sender


@pytest.fixture
def carry():
    near, far = Pipe()
    sender, receiver = Sender(near), Receiver(far)

    def carry(message):
        arriving = pool.submit(receiver.receive)
        sender.send(message)
        return arriving.result(60)

    with ThreadPoolExecutor(1) as pool, near:
        yield carry


def test_arrays_of_any_layout_arrive_equal(carry):
    large = np.random.default_rng(0).random((900, 700), np.float32)  # more than a socket's buffer
    arrays = [large, large.T, large[::2, ::-1], large[5:], large[:0], np.frombuffer(b"abc", np.uint8), large]
    for _ in range(2):
        for sent, received in zip(arrays, carry(arrays), strict=True):
            np.testing.assert_array_equal(received, sent, strict=True)


def test_an_array_crosses_once_and_is_kept_as_long_as_the_senders(carry):
    pixels = np.ones((2, 50, 3), np.uint8)
    first, second = carry(pixels), carry((7, pixels))[1]
    assert np.shares_memory(first, second)
    kept = weakref.ref(first.base)
    del first, second
    assert carry(None) is None and kept() is not None
    del pixels
    assert carry(None) is None and kept() is None


def test_an_array_at_a_freed_ones_address_is_not_taken_for_it(carry):
    addresses = set()
    for value in range(100):
        pixels = np.full(9, value)
        addresses.add(id(pixels))
        assert carry(pixels).tolist() == [value] * 9
        del pixels
    assert len(addresses) < 100


def test_a_sender_that_dies_inside_an_array_ends_the_receiver():
    (near, tap), (relay, far) = Pipe(), Pipe()
    Sender(near).send(np.ones(100))
    with relay:
        os.write(relay.fileno(), os.read(tap.fileno(), 1 << 16)[:-1])
    with pytest.raises(EOFError):
        Receiver(far).receive()
