"""The HTTP interface, on a model whose answer is known."""

import io
import json
import socket
import struct
import threading
import zlib
from urllib.request import urlopen

import jsonschema
import numpy as np
import pytest
import tifffile
from PIL import Image

from swin_dense.cli import main
from swin_dense.serving import batching, guard
from tests.inference.perfect import CLASSES, scene
from tests.serving.client import PATIENCE, TOKEN, answer_on, encoded, wait_for

SCENE = encoded(scene())


@pytest.fixture
def held(perfect, monkeypatch):
    """Keeps the model in its first batch until `held.set()`. `held.jobs` lists all submitted."""
    release, run, submit = threading.Event(), perfect.run, batching.Batcher.submit
    release.jobs, release.running = [], threading.Event()

    def run_when_released(*args, **keywords):
        release.running.set()
        assert release.wait(PATIENCE)
        return run(*args, **keywords)

    def submit_and_note(*args, **keywords):
        release.jobs.append(future := submit(*args, **keywords))
        return future

    perfect.run = run_when_released
    monkeypatch.setattr(batching.Batcher, "submit", submit_and_note)
    yield release
    release.set()


def queue_up(client, held, *requests):
    """Occupies the model, then sends each (body, path) in turn. Gives all their connections."""
    connections = [client.send(SCENE)]
    assert held.running.wait(PATIENCE)
    for request in requests:
        connections.append(client.send(*request))
        wait_for(lambda: len(held.jobs) == len(connections))
    return connections


def scores(entry):
    return [round(255 * each["score"]) for each in entry["detections"]]


def assert_as_documented(client, entry):
    api = client.get("/openapi.json")[1]
    documented = api["paths"]["/predict"]["post"]["responses"]["200"]["content"]
    jsonschema.validate(entry, documented["application/json"]["schema"] | api)


@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_an_answer_is_an_entry_of_predictions_json(serve, perfect, task, tmp_path):
    perfect.task, exif = task, Image.Exif()
    exif[0x0112] = 6  # The photo is stored on its side.
    (photo := tmp_path / "a.png").write_bytes(encoded(scene(), exif=exif))
    assert main(["predict", "perfect.pth", str(photo), "--out", str(tmp_path / "out")]) == 0
    (wanted,) = json.loads((tmp_path / "out/predictions.json").read_text())["images"]

    client = serve()
    status, entry = client.post(photo.read_bytes(), "/predict?picture=true")
    assert status == 200 and entry.keys() == wanted.keys() and entry["width"] == 120
    assert_as_documented(client, entry)
    for key in {"picture", "label_map"} & wanted.keys():
        images = map(Image.open, (urlopen(entry.pop(key)), tmp_path / "out" / wanted.pop(key)))
        np.testing.assert_array_equal(*map(np.array, images))
    assert entry == wanted | {"file": None}
    in_form = client.post_form(('name="x"; filename="кот.png"', photo.read_bytes()))[1]
    assert in_form.items() >= (wanted | {"file": "кот.png"}).items()


def test_a_request_may_have_its_own_threshold(serve, perfect):
    client = serve(score_thr=0.7)
    assert scores(client.post(SCENE)[1]) == [240, 200]
    assert scores(client.post(SCENE, "/predict?score_thr=0.1")[1]) == [240, 200, 150, 50]
    for query in ("score_thr=2", "score_thr=nan", "score_thr=high", "threshold=0.5"):
        assert client.post(SCENE, f"/predict?{query}")[0] == 422
    model = client.get("/model")[1]
    assert (model["classes"], model["score_thr"]) == (list(CLASSES), 0.7)
    perfect.task = "segmentation"
    assert serve().post(SCENE, "/predict?score_thr=0.1")[0] == 400


def test_waiting_requests_share_batches_and_get_their_own_answers(serve, perfect, held):
    client = serve(batch_size=3)
    photos = [encoded(np.minimum(scene(), [200 + n, 255, 255]).astype("u1")) for n in range(1, 5)]
    requests = [(photo,) for photo in photos]
    requests.insert(2, (SCENE[:-400],))  # Its header is sound, so it fails in its turn.
    connections = queue_up(client, held, *requests, (SCENE, "/predict?score_thr=0.9"))
    held.set()
    statuses, entries = zip(*map(answer_on, connections), strict=True)
    assert statuses == (200, 200, 200, 400, 200, 200, 200)
    assert [scores(entries[i])[0] for i in (1, 2, 4, 5)] == [201, 202, 203, 204]
    assert scores(entries[-1]) == [240]
    assert list(map(len, perfect.batches)) == [1, 3, 1, 1]


def test_an_image_that_breaks_the_model_fails_alone(serve, perfect, held):
    run = perfect.run

    def run_or_fail(batch, *args, **keywords):
        if any(each.data.min() == 255 for each in batch):
            raise RuntimeError("/secret/path")
        return run(batch, *args, **keywords)

    perfect.run, client = run_or_fail, serve()
    white = encoded(np.full_like(scene(), 255))
    connections = queue_up(client, held, (SCENE,), (white,), (SCENE,))
    held.set()
    answers = list(map(answer_on, connections))
    assert [status for status, _ in answers] == [200, 200, 500, 200]
    assert "secret" not in str(answers)


def test_a_full_queue_answers_503_while_the_model_is_busy(serve, perfect, held):
    client = serve(max_queue=2)
    running, waiting = queue_up(client, held, (SCENE,))
    # This client reads only once it has sent all, and has asked for the connection to be closed.
    refused = client.send(bytes(20_000_000), Connection="close").getresponse()
    assert (refused.status, refused.getheader("Retry-After")) == (503, "1")
    assert client.get("/health") == (200, {"status": "ok"})

    waiting.close()  # Its place is given up, and its image is never run.
    wait_for(held.jobs[1].cancelled)
    wait_for(lambda: client.post(b"")[0] == 400)
    held.set()
    assert answer_on(running)[0] == client.post(SCENE)[0] == 200
    assert len(perfect.batches) == 2


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + SCENE[24:29]
    return SCENE[:12] + header + struct.pack(">I", zlib.crc32(header)) + SCENE[33:]


def tiff_of(shape, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, np.zeros(shape, np.uint8), compression="zlib", **options)
    return file.getvalue()


def test_bodies_and_pixels_past_their_limits_get_413(serve, perfect):
    client = serve(max_body_mb=0.1, max_megapixels=0.0192)
    assert client.post(SCENE + bytes(100_000 - len(SCENE)))[0] == 200  # at both limits
    too_long = SCENE + bytes(100_001 - len(SCENE))
    answers = [
        client.post(too_long),
        client.post(iter([too_long[:60_000], too_long[60_000:]])),  # chunked, of no stated length
        client.post(b"", Content_Length=str(10**12)),  # refused before any of it arrives
        client.post_form(('name="file"; filename="a.png"', too_long)),
    ]
    assert answers == [(413, {"detail": "The body is past the limit of 0.1 MB."})] * 4
    for image in (
        encoded(scene(121, 160)),
        png_that_claims(100_000, 100_000),
        tiff_of((40, 100, 100), photometric="minisblack"),
        tiff_of((16, 16), tile=(1024, 1024)),
    ):
        status, refusal = client.post(image)
        assert status == 413 and "0.0192 megapixels" in refusal["detail"]
    assert len(perfect.batches) == 1


def test_a_stalled_upload_gives_up_its_place(serve, monkeypatch):
    client = serve(max_queue=1)
    with monkeypatch.context() as patch:
        patch.setattr(guard, "UPLOAD_SECONDS", 0.1)
        assert client.post(SCENE[:10], Content_Length=str(len(SCENE)))[0] == 408
    assert client.post(SCENE)[0] == 200


def test_only_an_image_is_taken_and_no_path_or_url(serve, perfect, tmp_path):
    client = serve()
    (path := tmp_path / "a.png").write_bytes(SCENE)
    names = [str(path).encode(), path.as_uri().encode(), f"{client.url}/health".encode()]
    deep = encoded(np.zeros((8, 8), np.uint16))
    for body in (b"", SCENE[:20], SCENE[:-400], deep, json.dumps({"path": str(path)}), *names):
        status, refusal = client.post(body)
        assert status == 400 and refusal["detail"].startswith("The image"), refusal
    file = ('name="file"; filename="a.png"', SCENE)
    for form in ([], [file, file], [file, ('name="score_thr"', b"1")], [('name="file"', names[0])]):
        assert client.post_form(*form)[0] == 400
    assert client.post(b"x", Content_Type="multipart/form-data")[0] == 400
    assert client.post(b"junk", Content_Type="multipart/form-data; boundary=cut")[0] == 400
    assert client.post(b"", f"/predict?path={path}")[0] == 422
    assert perfect.batches == []


def test_without_a_token_other_sites_pages_are_refused(serve, perfect):
    client = serve()
    for name in ("photos.example", "localhost.example", "127.0.0.1.example", "[", ""):
        host = f"{name}:{client.port}"  # as after DNS rebinding
        assert client.post(SCENE, Host=host, Origin=f"http://{host}")[0] == 403
        assert client.get("/model", Host=host)[0] == 403
    for origin in ("http://photos.example", "null", "http://127.0.0.1:1"):
        assert client.post(SCENE, Origin=origin)[0] == 403
    assert perfect.batches == []
    for host in (f"localhost:{client.port}", "[::1]:9000", "127.0.0.1"):  # also through a tunnel
        assert client.post(SCENE, Host=host, Origin=f"http://{host}")[0] == 200


def test_a_token_guards_all_that_tells_of_the_model(serve, perfect, monkeypatch):
    monkeypatch.setenv("SWIN_DENSE_TOKEN", TOKEN)
    client = serve()
    for wrong in ("", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}0", "Bearer", "Bearer \xe9"):
        assert client.get("/model", Authorization=wrong)[0] == 401
        for path in ("/predict", "/preview"):
            assert client.post(SCENE, path, Authorization=wrong)[0] == 401
    assert perfect.batches == []
    assert client.post(SCENE, Authorization=f"Bearer {TOKEN}", Host="photos.example")[0] == 200
    assert client.get("/health") == (200, {"status": "ok"})
    api = client.get("/openapi.json")[1]
    assert api["paths"]["/predict"]["post"]["security"] and CLASSES[1] not in str(api)


def test_mistakes_in_starting_it_are_named_before_the_model_is_loaded(capsys, monkeypatch):
    monkeypatch.delenv("SWIN_DENSE_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in {
            "--host 0.0.0.0": "--host 0.0.0.0 lets other machines in, so it needs a token",
            "--host 0": "needs a token",
            "--host ::": "needs a token",
            "--token secret": "--token needs at least 16",
            f"--port {taken.getsockname()[1]}": "Choose another --port",
        }.items():
            assert main(["serve", "missing.pth", *flags.split()]) == 1
            assert message in capsys.readouterr().err
