"""Reading, editing and running the ONNX files that `export` writes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..errors import CheckpointError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, when the runtime is imported

import onnxruntime

PRODUCER = "swin-dense"


def read_export(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_from_string(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except DecodeError as error:
        raise CheckpointError(f"{path} is damaged, or no ONNX file. Export it again.") from error
    if model.producer_name != PRODUCER:
        raise CheckpointError(
            f"{path} was not written by `swin-dense export`, so what its outputs mean is unknown. "
            "Give a checkpoint, or a file exported from one."
        )
    return model


def set_constant(model: onnx.ModelProto, name: str, value: float) -> None:
    (constant,) = (each for each in model.graph.initializer if each.name == name)
    constant.CopyFrom(onnx.helper.make_tensor(name, constant.data_type, [1], [value]))


def set_outputs(model: onnx.ModelProto, names: Sequence[str]) -> None:
    """Also drops what these tensors do not need, since the runtime would compute it."""
    graph, needed = model.graph, set(names)
    described = {output.name: output for output in graph.output}
    outputs = [described.get(name) or onnx.ValueInfoProto(name=name) for name in names]
    del graph.output[:]
    graph.output.extend(outputs)
    for place, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(node.output):
            del graph.node[place]
        else:
            needed |= _read_by(node)
    for place, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name not in needed:
            del graph.initializer[place]


def _read_by(node: onnx.NodeProto) -> set[str]:
    in_branches = (inner for attribute in node.attribute for inner in attribute.g.node)
    return set(node.input).union(*map(_read_by, in_branches))


def session_of(model: onnx.ModelProto, provider: Any = "CPUExecutionProvider") -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():  # as PyTorch does
        options.intra_op_num_threads = int(threads)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[provider])


def has_cuda() -> bool:
    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def outputs_of(session: Any, images: np.ndarray) -> dict[str, np.ndarray]:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"images": images}), strict=True))
