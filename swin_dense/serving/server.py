"""`serve`: its settings, its socket and its signals. Imports nothing heavy until it is called."""

import contextlib
import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import MISSING, dataclass
from ipaddress import ip_address
from typing import Any

from ..errors import ConfigError
from ..inference.options import PredictorOptions
from ..installation import require_packages
from ..messages import option
from ..options import COUNT, RATE, SOURCE, Kind, setting

_log = logging.getLogger("swin_dense")

TOKEN_VARIABLE = "SWIN_DENSE_TOKEN"
_NEW_TOKEN = f"export {TOKEN_VARIABLE}=$(python -c 'import secrets; print(secrets.token_hex())')"
_TEXT = Kind("text", lambda text: isinstance(text, str) and text != "", str)
_PORT = Kind("a port from 0 to 65535", lambda n: type(n) is int and 0 <= n < 2**16, int)


@dataclass(frozen=True, kw_only=True)
class ServeOptions(PredictorOptions):
    model: str = setting(
        SOURCE,
        "MODEL",
        "a work folder, a checkpoint, an .onnx file or a config's name",
        MISSING,
        positional=True,
    )
    host: str = setting(
        _TEXT, "ADDRESS", "any but loopback needs a token (default: 127.0.0.1)", "127.0.0.1"
    )
    port: int = setting(_PORT, "N", "0 takes a free one (default: 8000)", 8000)
    token: str | None = setting(
        _TEXT, "SECRET", f"what clients must send (default: ${TOKEN_VARIABLE}, which ps hides)"
    )
    batch_size: int = setting(COUNT, "N", "the most waiting images in one pass (default: 4)", 4)
    max_body_mb: float = setting(RATE, "X", "a larger request gets 413 (default: 32)", 32)
    max_megapixels: float = setting(RATE, "X", "a larger image gets 413 (default: 50)", 50)
    max_queue: int = setting(COUNT, "N", "requests in flight; more get 503 (default: 64)", 64)

    def __post_init__(self) -> None:
        super().__post_init__()
        token = self.token or os.environ.get(TOKEN_VARIABLE) or None
        if token and not re.fullmatch(r"[!-~]{16,}", token):
            raise ConfigError(
                f"{option('token') if self.token else TOKEN_VARIABLE} needs at least 16 ASCII "
                f"characters, without spaces. This makes one:\n  {_NEW_TOKEN}"
            )
        object.__setattr__(self, "token", token)


def serve(options: ServeOptions) -> None:
    """Runs the model in this thread and HTTP in another, until SIGTERM or Ctrl-C."""
    require_packages("Serving", "fastapi", "fastapi_offline", "python_multipart", "uvicorn")
    with _listen(options) as listener:  # first, as loading the model takes seconds
        import uvicorn

        from ..inference.predictor import Predictor
        from .app import create_app
        from .batching import Batcher

        predictor = Predictor(options.model, **options.predictor_keywords())
        batcher = Batcher(predictor, options.batch_size)
        app = create_app(batcher, options)
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))

        def run_http() -> None:
            try:
                server.run([listener])
            finally:
                batcher.close()

        def stop() -> None:
            server.should_exit = True

        http = threading.Thread(target=run_http, name="swin-dense-http", daemon=True)
        with _stop_on_signal(stop):
            http.start()
            address, port = listener.getsockname()[:2]
            url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
            _log.info(f"Serving {options.model} on {predictor.description}")
            _log.info(f"Page: {url}\nAPI:  {url}/docs")
            try:
                batcher.run()
            finally:  # after a second signal, or once all requests have been answered
                server.force_exit = server.should_exit = True
                http.join()


def _listen(options: ServeOptions) -> socket.socket:
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"{option('host', options.host)} is no address of this machine. Give one such as "
            "127.0.0.1, without a port, or 0.0.0.0 for all of them."
        ) from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not ip_address(address[0]).is_loopback and not options.token:
        raise ConfigError(
            f"{option('host', options.host)} lets other machines in, so it needs a token. "
            f"Give {option('token')}, or set one in the environment:\n  {_NEW_TOKEN}"
        )
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {options.host}, port {options.port}: {os.strerror(error.errno or 0)}"
            f". Choose another {option('port')} or {option('host')}."
        ) from None
    # Connections inherit this. Otherwise an answer's body waits 40 ms for its header's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def _stop_on_signal(stop: Callable[[], None]) -> Iterator[None]:
    """The first SIGTERM or Ctrl-C calls `stop`. A second one has its usual effect."""
    earlier: dict[int, Any] = {}

    def restore_handlers() -> None:
        while earlier:
            signal.signal(*earlier.popitem())

    def on_signal(*_: object) -> None:
        restore_handlers()
        stop()
        _log.info("Stopping after the requests in flight. A second signal stops at once.")

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            earlier[number] = signal.signal(number, on_signal)
    try:
        yield
    finally:
        restore_handlers()
