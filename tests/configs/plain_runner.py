"""Trains and tests configs with mmengine alone: `plain_runner.py CONFIG...` prints their scores."""

import json
import sys

from mmengine import Config
from mmengine.runner import Runner


def run(path):
    cfg = Config.fromfile(path)  # the first time, nothing of ours has been imported

    from swin_dense.config.pipelines import set_image_size
    from swin_dense.config.slim import slim

    slim(cfg)
    set_image_size(cfg, 64)
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        loader.update(batch_size=2, num_workers=0, persistent_workers=False)
    cfg.val_dataloader.batch_size = 1
    cfg.train_cfg.update({"max_epochs": 1} if "max_epochs" in cfg.train_cfg else {"max_iters": 2})
    cfg.update(work_dir=f"runs/{cfg.model.type}", log_level="ERROR", randomness=dict(seed=0))
    runner = Runner.from_cfg(cfg)
    runner.train()
    assert runner.iter >= 2
    return runner.val()


if __name__ == "__main__":
    scores = [sorted(run(path)) for path in sys.argv[1:]]
    print(json.dumps(scores))
