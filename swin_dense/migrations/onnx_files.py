"""ONNX files that earlier releases exported, brought to today's form when they are read."""

import json
from typing import Any

import numpy as np


def migrate_export(model: Any) -> None:
    """Change `model` in memory, so that it says what a file exported today does."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if "task" in metadata and not {"mask_threshold", "pixel_type"} & metadata.keys():
        for key, text in _read_from_graph(model.graph).items():
            model.metadata_props.add(key=key, value=text)


def _read_from_graph(graph: Any) -> dict[str, Any]:
    """The first files stated neither their pixel type nor how their masks are pasted."""
    import onnx  # slow to import, and only these files need it

    metadata = {}
    small = (tensor for tensor in graph.initializer if np.prod(tensor.dims) <= 3)
    numbers = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in small}
    if any(np.isclose(values, 123.675).any() for values in numbers.values()):  # ImageNet's mean
        metadata["pixel_type"] = "uint8"
    for loop in [node for node in graph.node if node.op_type == "Loop"]:  # which pastes the masks
        body = loop.attribute[0].g.node
        maps = [node for node in body if node.op_type == "Gather"][-1].input[0]
        graph.node.append(onnx.helper.make_node("Identity", [maps], ["mask_probabilities"]))
        metadata["mask_threshold"] = json.dumps(numbers[body[-1].input[1]].item())
    return metadata
