"""`swin-dense serve` in a process of its own, on real models."""

import re
import signal
import socket
import subprocess
import sys

import pytest

import swin_dense as sd
from tests.inference.models import photo, save, small_config
from tests.serving.client import PATIENCE, Client, answer_on, encoded, wait_for
from tests.serving.test_api import assert_as_documented

PHOTO = encoded(photo())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save(small_config("swin_t_imagenet"), tmp_path_factory.mktemp("served") / "model.pth")


def client_of(output):
    return Client(int(re.search(r"http://127\.0\.0\.1:(\d+)", output)[1]))


def assert_predicts_as(checkpoint, entry):
    wanted = sd.Predictor(checkpoint)(photo()).top()
    assert [(each["class"], each["score"]) for each in entry["top"]] == [
        (name, pytest.approx(score, abs=1e-4)) for name, score in wanted
    ]


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_sigterm_finishes_the_requests_in_flight(cli, checkpoint):
    server = cli.start("serve", checkpoint, "--port", 0)
    try:
        server.wait_until("/docs")
        client = client_of(server.so_far().output)
        uploading = client.send(PHOTO[:100], Content_Length=str(len(PHOTO)))
        sent = [client.send(PHOTO) for _ in range(6)]
        assert client.get("/health")[0] == 200  # It has accepted the earlier connections.
    finally:
        server.send_signal(signal.SIGTERM)
    wait_for(lambda: is_refused(client.port))
    uploading.send(PHOTO[100:])
    statuses, entries = zip(*map(answer_on, [*sent, uploading]), strict=True)
    assert statuses == (200,) * 7
    server.wait(ok=True)
    assert_predicts_as(checkpoint, entries[-1])


def test_an_onnx_file_is_served_without_torch(checkpoint):
    exported = sd.export(checkpoint, checkpoint.with_suffix(".onnx")).path
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "mmengine", "mmcv", "mmdet", "mmseg"]))
import swin_dense
swin_dense.serve({str(exported)!r}, port=0)
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=-1, text=True) as server:
        try:
            client = client_of(next((line for line in server.stderr if "http" in line), ""))
            status, entry = client.post(PHOTO)
            assert_as_documented(client, entry)
        finally:
            server.send_signal(signal.SIGINT)
        assert server.wait(PATIENCE) == 0
    assert status == 200
    assert_predicts_as(exported, entry)
