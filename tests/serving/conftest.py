import queue
import threading
from contextlib import nullcontext

import pytest

from swin_dense.serving import server
from tests.inference.conftest import perfect  # noqa: F401
from tests.serving.client import PATIENCE, Client


@pytest.fixture
def serve(perfect, monkeypatch):  # noqa: F811
    """`serve(**options)` starts the real server on the model `perfect`, and gives its client."""
    monkeypatch.delenv(server.TOKEN_VARIABLE, raising=False)
    ports, stops, threads = queue.Queue(), queue.Queue(), []
    listen = server._listen

    def listen_and_tell(options):
        listener = listen(options)
        ports.put(listener.getsockname()[1])
        return listener

    # A thread gets no signals, so the fixture takes the function that they would call.
    monkeypatch.setattr(server, "_listen", listen_and_tell)
    monkeypatch.setattr(server, "_stop_on_signal", lambda stop: nullcontext(stops.put(stop)))

    def start(**options):
        options = server.ServeOptions(model="perfect.pth", port=0, **options)
        thread = threading.Thread(target=server.serve, args=[options], daemon=True)
        thread.start()
        threads.append((thread, stops.get(timeout=PATIENCE)))
        return Client(ports.get())

    yield start
    for thread, stop in threads:
        stop()
        thread.join(PATIENCE)
        assert not thread.is_alive()
