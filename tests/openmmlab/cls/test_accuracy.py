import torch

from swin_dense.openmmlab.cls.accuracy import TopKAccuracy


def test_scores_and_findings():
    metric = TopKAccuracy()
    metric.dataset_meta = dict(classes=[*"abcd", "twin", "twin"])
    falling = torch.arange(7.0, 0, -1) / 100  # class 0 is the likeliest
    samples = [
        dict(img_path=f"{i}.jpg", pred_score=falling * sureness, gt_label=torch.tensor([label]))
        for i, (label, sureness) in enumerate([(0, 9), (4, 1), (5, 3), (5, 2), (0, 1)])
    ]
    metric.process(None, samples)
    assert metric.evaluate(5) == {"accuracy/top1": 40, "accuracy/top5": 60}
    per_class = metric.findings.per_class()
    assert per_class["a"] == {"recall": 100, "precision": 40}
    assert (per_class["b"], per_class["twin (5)"]) == ({}, {"recall": 0, "precision": 0})
    rows = metric.findings.images
    assert [row.path for row in rows] == ["2.jpg", "3.jpg", "1.jpg", "4.jpg", "0.jpg"]
    assert [row.fault for row in rows[2:4]] == ["twin taken for a (7%)", ""]
    assert rows[0].prediction["scores"].argmax() == 0
