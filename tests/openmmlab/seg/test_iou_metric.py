import pytest
import torch
from mmseg.evaluation import IoUMetric

from swin_dense.openmmlab.seg.iou_metric import DetailedIoUMetric


def evaluate(metric, classes, pairs):
    metric.dataset_meta = dict(classes=classes)
    samples = [
        dict(img_path=str(i), gt_sem_seg=dict(data=true), pred_sem_seg=dict(data=predicted))
        for i, (true, predicted) in enumerate(pairs)
    ]
    metric.process({}, samples)
    return metric.evaluate(len(samples))


def test_equals_mmseg_when_every_class_occurs():
    pairs = torch.randint(4, (3, 2, 1, 9, 7), generator=torch.Generator().manual_seed(0))
    pairs[:, 0, :, 0] = 255
    pairs[0, 1, :, 1:3] = 9  # an output that is no class
    kinds = dict(iou_metrics=["mIoU", "mDice", "mFscore"])
    ours, theirs = (evaluate(m(**kinds), "abcd", pairs) for m in (DetailedIoUMetric, IoUMetric))
    assert ours == theirs


def test_a_class_that_the_split_lacks_has_no_score():
    metric = DetailedIoUMetric()
    true, predicted = torch.tensor([[[0, 0, 1, 1, 255]], [[0, 2, 1, 1, 0]]])
    assert evaluate(metric, "abc", [(true, predicted)])["mIoU"] == pytest.approx(75)
    assert metric.findings.per_class() == {
        "a": {"IoU": 50, "recall": 50, "precision": 100},
        "b": {"IoU": 100, "recall": 100, "precision": 100},
        "c": {},
    }
    assert metric.findings.images[0].values == {"percent wrong": 25, "labelled pixels": 4}


def test_only_the_worst_images_keep_their_predictions():
    metric, wrong = DetailedIoUMetric(), [3, 9, 0, 1, 7, 4, 8, 2, 6]
    guesses = [(torch.arange(10) < count).long().view(1, 2, 5) for count in wrong]
    evaluate(metric, "ab", [(torch.zeros_like(guess), guess) for guess in guesses])
    rows = metric.findings.images
    assert [wrong[int(row.path)] for row in rows] == sorted(wrong, reverse=True)
    assert [row.prediction["label_map"].sum() for row in rows if row.prediction] == [
        9,
        8,
        7,
        6,
        4,
        3,
    ]


def test_predictions_are_still_written_to_output_dir(tmp_path):
    true = torch.tensor([[[0, 1], [1, 1]]])
    assert (
        evaluate(DetailedIoUMetric(output_dir=str(tmp_path)), "ab", [(true, true)])["mIoU"] == 100
    )
    assert (tmp_path / "0.png").is_file()
