"""A regression of two layers, which the runner trains in a fraction of a second."""

import copy

import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, METRICS, MODELS
from torch import nn

import tests.training.engine.faults  # noqa: F401
from swin_dense.openmmlab.findings import Findings
from swin_dense.training.engine.runner import DenseRunner
from swin_dense.training.isolation import isolated


@DATASETS.register_module(force=True)
class ToyData(torch.utils.data.Dataset):
    metainfo = dict(classes=["toy"])

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return dict(inputs=torch.randn(4, generator=torch.Generator().manual_seed(index)))


@MODELS.register_module(force=True)
class ToyModel(BaseModel):
    def __init__(self, backbone):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))

    def forward(self, inputs, mode):
        inputs = torch.stack(inputs)
        errors = (self.layers(inputs) - inputs).square().mean(1)
        if mode == "loss":
            return dict(loss_fit=errors, loss_size=self.layers[0].weight.square().mean())
        return [dict(error=error) for error in errors]


@METRICS.register_module(force=True)
class ToyMetric(BaseMetric):
    """`score` falls with the error. `script` lists each step's `mAP`, and threshold."""

    default_prefix = ""

    def __init__(self, script=None):
        super().__init__()
        self.script = script

    def process(self, data_batch, data_samples):
        self.results += [float(sample["error"]) for sample in data_samples]

    def compute_metrics(self, results):
        scores = dict(score=-sum(results))
        if self.script:
            scores["mAP"] = self.script[MessageHub.get_current_instance().get_info("step")]
            self.findings = Findings([], {}, [], thresholds=dict(score_thr=scores["mAP"]))
        return scores


def toy_config(folder, fault=None, script=None, **changes):
    loader = dict(dataset=dict(type="ToyData"), batch_size=2, sampler=dict(type="DefaultSampler"))
    fixed = dict(loader, sampler=dict(type="DefaultSampler", shuffle=False))
    hooks = [dict(type="Step")]
    if fault:
        hooks.append(dict(zip(("type", "what", "steps"), ("Fault", *fault), strict=True)))
    config = dict(
        work_dir=str(folder),
        task="classification",
        class_names=["toy"],
        model=dict(type="ToyModel", backbone={}),
        train_dataloader=loader,
        train_cfg=dict(type="IterBasedTrainLoop", max_iters=12, val_interval=2),
        optim_wrapper=dict(
            optimizer=dict(type="AdamW", lr=0.05, weight_decay=0.1),
            paramwise_cfg=dict(norm_decay_mult=0.0),
        ),
        default_hooks=dict(
            logger=dict(type="LoggerHook", interval=2),
            checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=4),
        ),
        log_processor=dict(by_epoch=False),
        custom_hooks=hooks,
        visualizer=dict(type="Visualizer", name="visualizer"),
        randomness=dict(seed=0),
    )
    for phase in ("val", "test"):
        config[f"{phase}_dataloader"], config[f"{phase}_cfg"] = fixed, {}
        config[f"{phase}_evaluator"] = dict(type="ToyMetric", script=script)
    return Config(config | changes, format_python_code=False)


def run(cfg, resume=None):
    """Train, from the checkpoint `resume` in the work folder if one is named."""
    cfg = copy.deepcopy(cfg)
    if resume:
        cfg.update(resume=True, load_from=f"{cfg.work_dir}/{resume}")
    with isolated():
        runner = DenseRunner.from_cfg(cfg)
        runner.train()
    return runner


def score(cfg, checkpoint):
    cfg = copy.deepcopy(cfg)
    cfg.update(train_cfg=None, train_dataloader=None, optim_wrapper=None, load_from=str(checkpoint))
    with isolated():
        return DenseRunner.from_cfg(cfg).test()["score"]
