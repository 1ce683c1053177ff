"""Reading, editing and running the ONNX files that `export` writes."""

import os
import re
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ..errors import CheckpointError, ConfigError
from ..messages import option
from ..migrations.onnx_files import migrate_export

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, when the runtime is imported

import onnxruntime

PRODUCER = "swin-dense"
FEATURES = "features"  # the backbone's last level, which is inside each file but is no output
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

ModelProto = Any  # onnx's


def _import_protobuf_classes() -> Any:
    """Load them without the rest of `onnx`, whose import of ml_dtypes takes half a second."""
    package: Any = find_spec("onnx")
    spec: Any = PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


_proto = _import_protobuf_classes()


def read_export(path: Path) -> ModelProto:
    try:
        model = _proto.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except DecodeError as error:
        raise CheckpointError(f"{path} is damaged, or no ONNX file. Export it again.") from error
    if model.producer_name != PRODUCER:
        raise CheckpointError(
            f"{path} was not written by `swin-dense export`, so what its outputs mean is unknown. "
            "Give a checkpoint, or a file exported from one."
        )
    migrate_export(model)
    return model


def get_constant(model: ModelProto, name: str) -> float:
    constant = _constant_named(model, name)
    return np.frombuffer(constant.raw_data, _dtype_of(constant)).item()


def set_constant(model: ModelProto, name: str, value: float) -> None:
    constant = _constant_named(model, name)
    constant.raw_data = np.array(value, _dtype_of(constant)).tobytes()


def make_input(model: ModelProto, name: str) -> float:
    """Let each run give a constant a new value, and return its default."""
    constant = _constant_named(model, name)
    tensor = model.graph.input.add(name=name).type.tensor_type
    tensor.elem_type = constant.data_type
    tensor.shape.dim.add(dim_value=1)
    return get_constant(model, name)


def _constant_named(model: ModelProto, name: str) -> Any:
    (constant,) = (each for each in model.graph.initializer if each.name == name)
    return constant


def _dtype_of(constant: Any) -> str:
    return "<f4" if constant.data_type == _proto.TensorProto.FLOAT else "<i8"


def set_outputs(model: ModelProto, names: Sequence[str]) -> None:
    """Make these tensors the outputs, and drop what they do not need, or it would be computed."""
    graph, needed = model.graph, set(names)
    described = {output.name: output for output in graph.output}
    outputs = [described.get(name) or _proto.ValueInfoProto(name=name) for name in names]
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


def _read_by(node: Any) -> set[str]:
    in_branches = (inner for attribute in node.attribute for inner in attribute.g.node)
    return set(node.input).union(*map(_read_by, in_branches))


def open_session(model: ModelProto, device: str = "cpu", *, spin: bool = True) -> Any:
    """Start ONNX Runtime on "cpu" or "cuda:N". It would fall back to the CPU in silence.

    Without `spin`, its idle threads sleep, and leave their cores to decoding and drawing.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():  # as PyTorch does
        options.intra_op_num_threads = int(threads)
    if device == "cpu":
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[_CPU])
    if hasattr(onnxruntime, "preload_dlls"):  # from 1.21: finds the CUDA that pip installed
        onnxruntime.preload_dlls()
    # The default search times every convolution algorithm again for each size of image.
    settings = dict(device_id=int(device[len("cuda:") :]), cudnn_conv_algo_search="HEURISTIC")
    providers = [(_CUDA, settings), _CPU]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)
    if _CUDA not in session.get_providers():
        raise ConfigError(
            f"ONNX Runtime cannot use {device}: its CUDA or cuDNN libraries did not load. Run "
            f"pip install 'onnxruntime-gpu[cuda,cudnn]', or use {option('device', 'cpu')}."
        )
    session.disable_fallback()
    return session


def choose_runtime_device(asked: str | None, model: ModelProto) -> str:
    """Return "cpu" or "cuda:N". The default is CUDA, if the runtime and the file suit it."""
    has_cuda = _CUDA in onnxruntime.get_available_providers()
    if asked == "cpu" or (asked is None and (not has_cuda or is_quantized(model))):
        return "cpu"
    cuda = re.fullmatch(r"cuda(?::(\d+))?", asked or "cuda")
    if not cuda or not has_cuda or is_quantized(model):
        raise ConfigError(
            f"{option('device', asked)} cannot be used: an exported file runs on cpu or, if it is "
            "not int8 and onnxruntime-gpu is installed, on cuda."
        )
    return f"cuda:{cuda[1] or 0}"


def is_quantized(model: ModelProto) -> bool:
    return any(each.domain == "com.microsoft" for each in model.opset_import)


def run_session(session: Any, images: np.ndarray, **constants: Any) -> dict[str, np.ndarray]:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"images": images, **constants}), strict=True))
