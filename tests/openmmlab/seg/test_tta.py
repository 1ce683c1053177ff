import numpy as np
import torch
from mmengine.registry import MODELS

from tests.configs.models import batch_of, build, scope_of, slimmed


@torch.no_grad()
def test_labels_and_probabilities_equal_mmsegs():
    cfg = slimmed("upernet_swin_t_ade20k")
    model = build(cfg)
    views = cfg.tta_pipeline[1].transforms
    views[0] = [dict(type="Resize", scale=(4 * side, side), keep_ratio=True) for side in (32, 56)]
    del views[2]  # the labels
    images = np.random.default_rng(0).integers(0, 256, (2, 40, 60, 3), dtype=np.uint8)
    items = [dict(img=image, img_path=f"{i}.png") for i, image in enumerate(images)]

    def predict(kind):
        with scope_of(cfg):
            wrapper = MODELS.build(dict(type=kind, module=model))
        return wrapper.test_step(batch_of(cfg, cfg.tta_pipeline, items))

    data = batch_of(cfg, cfg.tta_pipeline, items)
    outputs = [
        model.test_step(dict(inputs=inputs, data_samples=samples))
        for inputs, samples in zip(data["inputs"], data["data_samples"], strict=True)
    ]
    probabilities = [
        torch.stack([view.seg_logits.data.softmax(0) for view in image]).mean(0)
        for image in zip(*outputs, strict=True)
    ]
    for ours, theirs in zip(predict(cfg.tta_model.type), predict("SegTTAModel"), strict=True):
        assert ours.img_path == theirs.img_path
        assert len(theirs.pred_sem_seg.data.unique()) > 1
        assert torch.equal(ours.pred_sem_seg.data, theirs.pred_sem_seg.data)
        torch.testing.assert_close(ours.seg_logits.data.exp(), probabilities.pop(0))
