"""Slimmed Mask R-CNN and UPerNet, trained from scratch on generated shapes."""

from collections.abc import Iterator
from pathlib import Path

from mmengine.config import Config

from ..api import train
from ..config.files import load_config, save_config
from ..config.slim import slim
from ..inference.predictor import Predictor
from ..training.runs import Run
from .shapes import write_shapes

_SIDE = 128
_PICTURES = 4
# Folder: the shipped config, steps and images per step.
_MODELS = {
    "mask_rcnn": ("mask_rcnn_swin_t_coco", 300, 4),
    "upernet": ("upernet_swin_t_ade20k", 200, 4),
}


def run_demo(work_dir: Path, steps: int | None = None) -> Iterator[tuple[Run, Path]]:
    """Yield each model's outcome and its folder of pictures. Run again, it resumes."""
    data = write_shapes(work_dir / "shapes", side=_SIDE)
    for name, (recipe, default_steps, batch_size) in _MODELS.items():
        config = work_dir / f"{name}_demo.py"
        save_config(_demo_config(recipe), config)
        outcome = train(
            config,
            work_dir=work_dir / name,
            data=data,
            iters=steps or default_steps,
            batch_size=batch_size,
            image_size=_SIDE,
            lr=1e-3,
            seed=0,
            resume=True,
        )
        assert outcome is not None  # one process
        yield outcome, _draw(outcome.work_dir, sorted((data / "val").iterdir())[:_PICTURES])


def _demo_config(recipe: str) -> Config:
    cfg = load_config(recipe)
    slim(cfg)
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
    return cfg


def _draw(work_dir: Path, images: list[Path]) -> Path:
    folder = work_dir / "pictures"
    folder.mkdir(exist_ok=True)
    predictor = Predictor(work_dir)
    for image in images:
        predictor(image).draw().save(folder / image.name)
    return folder
