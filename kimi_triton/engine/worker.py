"""The engine's own process, which `EngineClient` starts with one end of a private socket pair.

In: the settings, then (request id, prompt, params) to add a request, or a request id alone to abort it.
Out: `Limits` or a `StartupError`, then a list of deltas for each step; log records at any time.
"""

import contextlib
import logging
import logging.handlers
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from kimi_triton.engine.messages import Delta
from kimi_triton.errors import RequestError, StartupError
from kimi_triton.torch_import import import_torch


class _LogToParent(logging.handlers.QueueHandler):
    def __init__(self, parent: Connection) -> None:
        super().__init__(SimpleQueue())
        self._parent = parent

    def enqueue(self, record: logging.LogRecord) -> None:
        self._parent.send(record)


def _receive(parent: Connection, inbox: SimpleQueue[Any]) -> None:
    """Queue the parent's messages, and end this process with it, even in the middle of a load or a step."""
    try:
        with contextlib.suppress(EOFError, OSError):
            while True:
                inbox.put(parent.recv())
    finally:
        os._exit(0)


def serve(parent: Connection) -> None:
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(parent, inbox), daemon=True).start()
    logger = logging.getLogger("kimi_triton")
    logger.addHandler(_LogToParent(parent))
    logger.setLevel(logging.DEBUG)  # the parent's level decides what is shown
    logger.propagate = False

    try:
        import_torch()  # takes seconds, so the parent is being watched by now
        from kimi_triton.engine.loop import Engine

        engine = Engine(inbox.get())
    except StartupError as error:
        parent.send(error)
        sys.exit(1)
    parent.send(engine.limits)

    while True:
        while not (engine.busy and inbox.empty()):
            match inbox.get():
                case (request_id, prompt, params):
                    try:
                        engine.add(request_id, prompt, params)
                    except RequestError as error:
                        parent.send([Delta(request_id, [], finish_reason="error", error=str(error))])
                case request_id:
                    engine.abort(request_id)
        if deltas := engine.step():
            parent.send(deltas)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which decides when to stop
    with contextlib.suppress(BrokenPipeError):
        serve(Connection(int(sys.argv[1])))
