"""Short runs of real processes, and what they leave."""

import json
import socket

import torch

SMALL = ["--image-size", 64, "--lr", 1e-3, "--seed", 3]
ADDONS = (
    "default_hooks.ema={'type': 'EMAHook', 'ema_type': 'MomentumAnnealingEMA', 'gamma': 1, "
    "'update_buffers': True}",
    "optim_wrapper.constructor=LayerRateConstructor",
    "optim_wrapper.paramwise_cfg.layer_decay=0.9",
)


def options(*settings, fault=None):
    """--cfg-options with `settings`, and a `Fault` hook made from a tuple of its arguments."""
    if fault:
        hook = dict(zip(("type", "what", "steps", "rank"), ("Fault", *fault), strict=False))
        imports = ["swin_dense.openmmlab", "tests.training.engine.faults"]
        settings += (f"custom_hooks={[hook]}", f"custom_imports.imports={imports}")
    return ["--cfg-options", *settings] if settings else []


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_processes(cli, count, *args, variables=("RANK", "WORLD_SIZE", "LOCAL_RANK")):
    """As a launcher would, but forked, which spares each the imports."""
    shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    places = ((rank, count, rank) for rank in range(count))
    return [
        cli.start(*args, env=shared | dict(zip(variables, map(str, place), strict=True)))
        for place in places
    ]


def run_processes(cli, count, *args, ok=True, **how):
    return [process.wait(ok) for process in start_processes(cli, count, *args, **how)]


def saved(path):
    return torch.load(path, weights_only=True)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def assert_identical(first, second):
    one, other = saved(first), saved(second)
    torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(
        one["optimizer"]["state"], other["optimizer"]["state"], rtol=0, atol=0
    )
