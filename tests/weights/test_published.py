"""Published models, from a server on this machine that holds files in the real ones' layouts."""

import hashlib
import json
import logging
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub
import pytest
import torch
import yaml

from swin_dense.checkpoints import (
    PUBLISHED,
    find_checkpoint,
    published_config,
    published_source,
    read_checkpoint,
)
from swin_dense.errors import WeightsError
from swin_dense.plan.model_loading import load_model_weights
from swin_dense.shipped import shipped_configs
from tests.weights import foreign, libraries
from tests.weights.foreign import MASK_RCNN, predictions


@pytest.fixture
def publish(site, monkeypatch):
    """Points a config's row at the site, and returns the path to put its file at."""
    folder, address = site

    def point(name, **changes):
        file = PUBLISHED[name].source.rpartition("/")[2]
        row = replace(PUBLISHED[name], **{"source": f"{address}/{file}", **changes})
        monkeypatch.setitem(PUBLISHED, name, row)
        return folder / file

    return point


def test_a_configs_name_gives_its_model_and_downloads_it_once(publish, caplog):
    from mmdet.datasets import CocoDataset

    caplog.set_level(logging.INFO, "swin_dense")
    theirs, served = foreign.their_model(MASK_RCNN, 80), publish(MASK_RCNN)
    torch.save(
        {"state_dict": libraries.official_backbone(theirs.state_dict(), "backbone.")}, served
    )
    checkpoint = read_checkpoint(MASK_RCNN)
    assert "Downloading http://127.0.0.1" in caplog.text
    assert tuple(checkpoint.classes) == CocoDataset.METAINFO["classes"]
    assert read_checkpoint(served).classes == checkpoint.classes  # as if fetched by hand

    served.unlink()
    ours = foreign.our_model(MASK_RCNN, 80)
    load_model_weights(ours, read_checkpoint(published_source(MASK_RCNN)), fine_tune=False)
    foreign.assert_same_predictions(predictions(ours), predictions(theirs))


def test_files_without_class_names_get_their_datasets(publish):
    from mmseg.datasets import ADE20KDataset

    for name in ("upernet_swin_b_22k_ade20k", "swin_b_imagenet"):  # the first has the longest name
        torch.save({"weight": torch.ones(1)}, publish(name, sha256=""))
    expected = [name.strip() for name in ADE20KDataset.METAINFO["classes"]]
    assert read_checkpoint("upernet_swin_b_22k_ade20k").classes == expected
    imagenet = read_checkpoint("swin_b_imagenet").classes
    assert (len(imagenet), imagenet[0], imagenet[281]) == (1000, "tench", "tabby")


def test_a_file_with_another_hash_is_not_kept(publish, tmp_path):
    served = publish(MASK_RCNN, sha256="01b0f990")
    torch.save({"weight": torch.ones(1)}, served)
    with pytest.raises(WeightsError, match=r"127\.0\.0\.1.* not the file that was published"):
        find_checkpoint(MASK_RCNN)
    assert [path for path in (tmp_path / "cache").rglob("*.pth*") if path.suffix != ".lock"] == []

    publish(MASK_RCNN, sha256=hashlib.sha256(served.read_bytes()).hexdigest()[:8])
    assert find_checkpoint(MASK_RCNN).read_bytes() == served.read_bytes()


def test_a_hub_file_is_checked_too(tmp_path, monkeypatch):
    libraries.transformers_swin().save_pretrained(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, **__: tmp_path / file)
    assert find_checkpoint("swin_s_imagenet") == tmp_path / "model.safetensors"
    with pytest.raises(WeightsError, match="not the file that was published"):
        find_checkpoint("swin_t_imagenet")


def test_a_failure_names_the_address_and_the_way_round_it(publish):
    publish(MASK_RCNN)
    with pytest.raises(WeightsError) as failure:
        find_checkpoint(MASK_RCNN)
    for part in (PUBLISHED[MASK_RCNN].source, "404", "by hand", f"config='{MASK_RCNN}'"):
        assert part in str(failure.value)


def test_a_folder_wins_over_a_name_but_not_over_the_word_published(publish, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert published_config(MASK_RCNN) == shipped_configs()[MASK_RCNN]
    (tmp_path / MASK_RCNN).mkdir()
    torch.save("mine", tmp_path / MASK_RCNN / "iter_1.pth")
    torch.save("theirs", publish(MASK_RCNN))
    assert published_config(MASK_RCNN) is None
    assert torch.load(find_checkpoint(MASK_RCNN)) == "mine"
    assert torch.load(find_checkpoint(published_source(f"configs/{MASK_RCNN}.py"))) == "theirs"


def test_configs_without_published_weights():
    for fetch in (find_checkpoint, published_source):
        with pytest.raises(WeightsError, match=f"No published weights.*{MASK_RCNN}"):
            fetch("htcpp_swin_l_coco")
    with pytest.raises(WeightsError, match=r"mine\.py is not a shipped config"):
        published_source("mine.py")
    with pytest.raises(WeightsError, match="Did you mean swin_t_imagenet"):
        find_checkpoint("swin_t_imagnet")


def test_every_row_is_a_shipped_configs():
    assert set(PUBLISHED) <= set(shipped_configs())


@pytest.mark.parametrize(
    "name", [n for n, row in PUBLISHED.items() if row.publisher == "OpenMMLab"]
)
def test_openmmlabs_rows_agree_with_its_own_index(name):
    row = PUBLISHED[name]
    package = "mmdet" if row.dataset.startswith("COCO") else "mmseg"
    folder = (
        Path(find_spec(package).origin).with_name(".mim") / "configs" / row.source.split("/")[5]
    )
    (index,) = folder.glob("metafile.y*ml")
    models = yaml.safe_load(index.read_bytes())["Models"]
    (model,) = [model for model in models if model.get("Weights") == row.source]
    assert row.score.split()[0] in json.dumps(model["Results"])
