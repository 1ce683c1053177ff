"""A client for the tests' own servers, on the standard library alone."""

import io
import json
import time
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection

from PIL import Image

PATIENCE = 120
TOKEN = "0123456789abcdef"


def encoded(pixels, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def answer_on(connection):
    """The status and the JSON of the answer to the request that was sent."""
    with closing(connection):
        answer = connection.getresponse()
        return answer.status, json.loads(answer.read())


@dataclass
class Client:
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, body=None, path="/predict", **headers):
        """Sends a POST, or without a body a GET, and does not wait for the answer."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def post(self, body, path="/predict", **headers):
        return answer_on(self.send(body, path, **headers))

    def get(self, path, **headers):
        return answer_on(self.send(None, path, **headers))

    def post_form(self, *parts):
        """Each part is the end of its Content-Disposition, and its content."""
        start = "--cut\r\nContent-Disposition: form-data; {}\r\n\r\n"
        body = b"".join(start.format(about).encode() + data + b"\r\n" for about, data in parts)
        return self.post(body + b"--cut--\r\n", Content_Type="multipart/form-data; boundary=cut")
