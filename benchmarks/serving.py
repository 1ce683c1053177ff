"""The server's throughput beside `Predictor`'s own, and its memory over many requests.

python -m benchmarks.serving MODEL PHOTOS [--clients 16] [--requests 64] [--rounds 5] [--soak 2000]

It starts `swin-dense serve MODEL` on a free loopback port. In each round, `Predictor.predict` runs
on the photos' bytes at each batch size, and then the clients post the same bytes. The clients
share the machine's cores with the server. The ratio is to `Predictor`'s better batch size.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import psutil

from swin_dense import Predictor
from swin_dense.images import IMAGE_SUFFIXES


@contextlib.contextmanager
def running_server(model: str, batch_size: int) -> Iterator[tuple[int, psutil.Process]]:
    """Yields its port and its process."""
    flags = ["--port", "0", "--batch-size", str(batch_size)]
    command = [sys.executable, "-m", "swin_dense", "serve", model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            for line in server.stderr:
                if port := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    yield int(port[1]), psutil.Process(server.pid)
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("The server did not start.")
        finally:
            server.terminate()
            server.communicate()


def post_all(port: int, images: Sequence[bytes], clients: int) -> None:
    """Each client keeps one connection, and sends the next image when it has its answer."""
    waiting = iter(images)

    def client(_: int) -> None:
        with contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection:
            for image in waiting:
                connection.request("POST", "/predict", image)
                answer = connection.getresponse()
                body = answer.read()
                assert answer.status == 200, body

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))


def predict_all(predictor: Predictor, images: Sequence[bytes], batch_size: int) -> None:
    for _ in predictor.predict(images, batch_size=batch_size):
        pass


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("photos", type=Path, help="a folder")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--requests", type=int, default=64, help="in each round")
    parser.add_argument("--rounds", type=int, default=5, help="0 measures only memory")
    parser.add_argument("--soak", type=int, default=2000, help="requests for memory; 0 for none")
    args = parser.parse_args()
    paths = sorted(p for p in args.photos.rglob("*") if p.suffix.lower() in IMAGE_SUFFIXES)
    photos = [path.read_bytes() for path in paths[:200]]

    with running_server(args.model, args.batch_size) as (port, process):
        if args.rounds:
            predictor, images = Predictor(args.model), list(islice(cycle(photos), args.requests))
            work = {
                f"Predictor, batches of {size}": partial(predict_all, predictor, images, size)
                for size in sorted({1, args.batch_size})
            }
            work[f"server, {args.clients} clients"] = partial(post_all, port, images, args.clients)
            # The first round warms up, and is not counted.
            rounds = [[_seconds(each) for each in work.values()] for _ in range(args.rounds + 1)]
            rates = [sorted(len(images) / t for t in ts[1:]) for ts in zip(*rounds, strict=True)]
            for name, own in zip(work, rates, strict=True):
                print(f"{name}: {median(own):.2f} images/s ({own[0]:.2f} to {own[-1]:.2f})")
            print(f"Ratio: {median(rates[-1]) / max(map(median, rates[:-1])):.2f}")
        images_left, step = cycle(photos), max(1, args.soak // 10)
        for done in range(step, args.soak + 1, step):
            post_all(port, list(islice(images_left, step)), args.clients)
            print(f"After {done} requests: {process.memory_info().rss / 1e6:.0f} MB resident")


if __name__ == "__main__":
    main()
