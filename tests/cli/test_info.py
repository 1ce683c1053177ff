from swin_dense.checkpoints import PUBLISHED
from swin_dense.shipped import shipped_configs


def test_lists_every_config_with_a_summary(cli):
    lines = cli("info").stdout.splitlines()
    listed = dict(line.split(maxsplit=1) for line in lines if line.startswith("  "))
    assert set(listed) == set(shipped_configs())
    assert all("Swin" in summary for summary in listed.values())
    assert {name for name, summary in listed.items() if summary[0] == "*"} == set(PUBLISHED)


def rows(finished):
    table = finished.stdout.split("\n\n")[1].splitlines()[1:]
    return {line.split()[0]: line.split()[1:] for line in table}


def test_parts_of_a_config(cli):
    finished = cli("info", "mask_rcnn_swin_t_coco")
    assert finished.stderr == ""
    table = rows(finished)
    assert list(table)[:3] == ["backbone", "neck", "rpn_head"]
    assert table["backbone"][0] == "27,520,698"
    assert table["total"][0] == "47,794,602" and round(float(table["total"][1])) == 267
    for fact in ("v1.0.2/mask_rcnn_swin_tiny_patch4_window7.pth", "Apache-2.0", "46.0 box AP"):
        assert fact in finished.stdout


def test_another_shape(cli):
    assert rows(cli("info", "swin_t_imagenet", "--shape", "448x224"))["total"][1] == "9.0"
    assert "1280x800" in cli("info", "swin_t_imagenet", "--shape", "0x5", ok=False).stderr


def test_upstreams_own_model_with_a_head_we_cannot_run(cli, tmp_path):
    path = tmp_path / "detr.py"
    path.write_text('_base_ = "mmdet::detr/detr_r18_8xb2-500e_coco.py"')
    table = rows(cli("info", path))
    assert float(table["backbone"][1]) > 0
    assert table["encoder"][1:] == table["total"][1:] == ["not", "counted"]


def test_an_unknown_name(cli):
    assert "htcpp_swin_l_coco" in cli("info", "htcpp_swin_x_coco", ok=False).stderr
