"""Grounding DINO here against transformers' model with the same random weights, on the CPU.

    python -m benchmarks.grounding_dino --size 800x1200 --classes 3 80
    python -m benchmarks.grounding_dino --photos DIR     # compares the outputs instead

The published files are not needed: the weights go through a folder in their layout.
"""

import argparse
import statistics
import string
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from mmengine.dataset import pseudo_collate
from torch import Tensor

from swin_dense.images import read_image
from swin_dense.inference.checkpoint_model import CheckpointModel
from swin_dense.inference.loading import load_model

CONFIG = "grounding_dino_swin_t_coco"
COCO = import_module("mmdet.datasets").CocoDataset.METAINFO["classes"]
# transformers' model takes these numbers for granted.
_FIXED = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: ".", 1029: "?"}


def write_vocabulary(folder: Path, size: int) -> None:
    """COCO's words, and letters to spell any other."""
    letters = string.ascii_lowercase + string.digits
    words = [*letters, *(f"##{letter}" for letter in letters), *"(),-", *" ".join(COCO).split()]
    rest = iter(dict.fromkeys(words))
    tokens = [_FIXED.get(number) or next(rest, f"[unused{number}]") for number in range(size)]
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")


def publish_random_model(folder: Path, **settings: Any) -> Any:
    """Save transformers' model as the Hub has it. No weight is 0 or 1, which would hide faults."""
    torch.manual_seed(0)
    config = transformers.GroundingDinoConfig(**settings)
    model: Any = transformers.GroundingDinoForObjectDetection(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight += torch.randn_like(weight) * (0.3 if name.endswith("_param") else 0.02)
        model.model.decoder.layer_norm.weight *= 0.1  # or the scores would all be 0 or 1
    model.save_pretrained(folder)
    write_vocabulary(folder, model.model.text_backbone.config.vocab_size)
    return model


def tokenize(folder: Path, names: Sequence[str]) -> Any:
    tokenizer = transformers.BertTokenizer.from_pretrained(folder)
    return tokenizer([". ".join(names) + "."], return_tensors="pt")


def network_input(ours: CheckpointModel, pixels: np.ndarray, *, native_size: bool) -> dict:
    packed = ours.prepare(pixels, native_size=native_size).data
    return ours.model.data_preprocessor(pseudo_collate([packed]))


@torch.no_grad()
def their_detections(model: Any, text: Any, image: Tensor, size: Sequence[int]) -> tuple:
    """Each query's box in an image of this height and width, and its score for each class."""
    from transformers.image_transforms import center_to_corners_format
    from transformers.models.grounding_dino.modeling_grounding_dino import build_label_maps

    output = model(pixel_values=image, **text)
    tokens = build_label_maps(output.logits, text.input_ids)[0].to(image.dtype)
    scores = output.logits[0].sigmoid() @ tokens.T / tokens.sum(1)
    corners: Any = center_to_corners_format(output.pred_boxes[0])
    return corners.clamp(0, 1) * torch.tensor([size[1], size[0]] * 2), scores


def differences(found: Any, boxes: Tensor, scores: Tensor) -> tuple[float, float]:
    """The largest errors of our detections, in pixels and in score, against the best of theirs."""
    ours = [torch.as_tensor(x) for x in (found.boxes, found.scores, found.labels)]
    box_errors = (ours[0][:, None] - boxes).abs().amax(2)
    score_errors = (ours[1][:, None] - scores.T[ours[2]]).abs()
    queries = (box_errors + score_errors).argmin(1, keepdim=True)
    ranked = (ours[1] - scores.flatten().topk(len(ours[1])).values).abs().max()
    score_error = max(score_errors.gather(1, queries).max(), ranked)
    return float(box_errors.gather(1, queries).max()), float(score_error)


def _compare(folder: Path, theirs: Any, photos: list[Path], args: argparse.Namespace) -> None:
    names = COCO[: args.classes[-1]]
    ours = load_model(str(folder), CONFIG, "cpu", prompt=names, image_size=args.size[0])
    if args.same_clamp:
        decoder: Any = import_module("mmdet.models.layers.transformer.dino_layers")
        logit = decoder.inverse_sigmoid
        decoder.inverse_sigmoid = lambda x, eps: logit(x, eps=1e-5)
    for photo in photos:
        pixels = read_image(photo)
        (found,) = ours.run([ours.prepare(pixels, native_size=False)], 0)
        image = network_input(ours, pixels, native_size=False)["inputs"]
        expected = their_detections(theirs, tokenize(folder, names), image, pixels.shape)
        box, score = differences(found, *expected)
        print(f"{photo.name}: {len(found)} boxes within {box:.1e} pixels, scores {score:.1e}")


def _timed_parts(model: Any, seconds: dict[str, float]) -> None:
    def watch(name: str, layer: Any) -> None:
        def add(sign: int) -> Callable[..., None]:
            return lambda *_: seconds.update({name: seconds[name] + sign * time.perf_counter()})

        layer.register_forward_pre_hook(add(-1))
        layer.register_forward_hook(add(1))

    for name in ("backbone", "language_model", "decoder"):
        watch(name, getattr(model, name))
    for fusion, layer in zip(model.encoder.fusion_layers, model.encoder.layers, strict=True):
        watch("fusion", fusion)
        watch("deformable attention", layer.self_attn)
        watch("feed-forward", layer.ffn)


def _time(folder: Path, theirs: Any, names: Sequence[str], args: argparse.Namespace) -> None:
    ours = load_model(str(folder), CONFIG, "cpu", prompt=names)
    pixels = np.random.default_rng(0).integers(0, 256, (*args.size, 3), np.uint8)
    batch, text = network_input(ours, pixels, native_size=True), tokenize(folder, names)
    contenders = dict(
        ours=lambda: ours.model(**batch, mode="predict"),
        transformers=lambda: theirs(pixel_values=batch["inputs"], **text),
    )
    times: dict[str, list[float]] = defaultdict(list)
    parts: dict[str, float] = defaultdict(float)
    contenders["ours"]()  # encodes the prompt
    _timed_parts(ours.model, parts)
    for _ in range(args.rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    here, there = map(statistics.median, times.values())
    print(f"{len(names)} classes, {text.input_ids.shape[1]} tokens:", end=" ")
    print(f"{here:.2f} s against {there:.2f} s, {there / here:.2f}x")
    print("  " + ", ".join(f"{name} {total / args.rounds:.2f}" for name, total in parts.items()))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=lambda s: [*map(int, s.split("x"))], default=[800, 1200])
    parser.add_argument("--classes", type=int, nargs="+", default=[3, 80], help="COCO's first N")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--photos", type=Path, help="compare on --rounds of the JPEGs in here")
    parser.add_argument(
        "--same-clamp", action="store_true", help="clamp boxes as transformers does"
    )
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        theirs = publish_random_model(folder)
        if args.photos:
            _compare(folder, theirs, sorted(args.photos.glob("*.jpg"))[: args.rounds], args)
        for count in () if args.photos else args.classes:
            _time(folder, theirs, COCO[:count], args)


if __name__ == "__main__":
    main()
