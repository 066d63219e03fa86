"""Serve a model over an OpenAI-compatible HTTP API."""

import argparse
import json
import logging
import shlex
import signal
import socket
import sys
from contextlib import closing

from kimi_triton.errors import StartupError
from kimi_triton.settings import Settings

DRAIN_SECONDS = 10  # how long open requests may run on after SIGTERM or Ctrl-C


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m kimi_triton.serve", description=__doc__, allow_abbrev=False)
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    group.add_argument("--port", type=int, default=8000, help="0 takes any free port (default: 8000)")
    group.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="the model's names in the API (default: MODEL)"
    )
    Settings.add_arguments(parser)
    return parser


def reserve_port(host: str, port: int) -> socket.socket:
    """Only listening keeps a second server off the port. Clients that come during the load wait for it."""
    # asyncio turns off Nagle's delay, which would hold back streamed tokens, only if the protocol is named.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        listener.bind((host, port))
        listener.listen()
    except (OSError, OverflowError, TypeError) as error:
        listener.close()
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise StartupError(f"Cannot listen on {host}:{port} ({reason}): change --host or --port.") from None
    return listener


def ready_message(listener: socket.socket, model_name: str) -> str:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    body = {"model": model_name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
    curl = [
        "curl",
        f"{url}/v1/chat/completions",
        "-H",
        "Content-Type: application/json",
        "-d",
        json.dumps(body),
    ]
    return f"Serving {model_name} at {url}\nTry it:\n  {shlex.join(curl)}"


def serve(settings: Settings, listener: socket.socket, model_names: list[str]) -> None:
    # Imported here to keep --help quick.
    import uvicorn

    from kimi_triton.api.app import build_app
    from kimi_triton.api.service import ChatService
    from kimi_triton.checkpoint import resolve_model
    from kimi_triton.config import load_model_config
    from kimi_triton.engine.client import EngineClient
    from kimi_triton.prompt import load_renderer

    # The small files come first, so that a fault in them is reported before the long load.
    folder = resolve_model(settings.model, weights=False)
    renderer = load_renderer(folder, load_model_config(folder, settings.hf_overrides))
    with closing(EngineClient(settings)) as engine:
        app = build_app(ChatService(engine, renderer, model_names))
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS)
        print(ready_message(listener, model_names[0]), flush=True)
        uvicorn.Server(config).run([listener])


def main() -> None:
    arguments = build_parser().parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kimi_triton").setLevel(logging.INFO)
    # Unwinding stops the engine's process. uvicorn passes the signal on to here once it has drained.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        settings = Settings.from_arguments(arguments)
        with reserve_port(arguments.host, arguments.port) as listener:
            serve(settings, listener, arguments.served_model_name or [settings.model])
    except StartupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
