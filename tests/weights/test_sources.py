"""Paths, folders, URLs and hub ids."""

import logging

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import EntryNotFoundError

from swin_dense import load_weights
from swin_dense.backbone.weights.architecture import imagenet_source, sizes_of
from swin_dense.checkpoints import find_checkpoint
from swin_dense.errors import WeightsError
from tests.backbone.nets import randomise
from tests.weights.libraries import ours


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for a hub whose one model, lab/swin, has no safetensors file."""
    monkeypatch.chdir(tmp_path)
    requests = []

    def download(repository, filename, revision):
        requests.append((repository, revision))
        if repository != "lab/swin":
            raise OSError("Repository Not Found\nand ten more lines")
        if filename != "pytorch_model.bin":
            raise EntryNotFoundError(filename)
        return tmp_path / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return requests


def test_a_url_is_downloaded_once(site):
    folder, address = site
    expected = randomise(ours()).state_dict()
    torch.save(expected, folder / "swin.pth")
    for _ in range(2):
        net = ours()
        load_weights(net, f"{address}/swin.pth?download=1")
        torch.testing.assert_close(net.state_dict(), expected)
        (folder / "swin.pth").unlink(missing_ok=True)


def test_urls_with_one_file_name_stay_apart(site):
    folder, address = site
    for run in ("a", "b"):
        (folder / run).mkdir()
        torch.save(run, folder / run / "best.pth")
        assert torch.load(find_checkpoint(f"{address}/{run}/best.pth")) == run


def test_a_failed_download_is_not_kept(site):
    folder, address = site
    with pytest.raises(WeightsError, match=r"Cannot download .*404"):
        find_checkpoint(f"{address}/swin.pth")
    (folder / "swin.pth").write_text("<html>Sign in</html>")
    with pytest.raises(WeightsError, match="is a web page"):
        find_checkpoint(f"{address}/swin.pth")
    torch.save("whole", folder / "swin.pth")
    assert torch.load(find_checkpoint(f"{address}/swin.pth")) == "whole"


def test_a_download_that_breaks_off_says_so_and_shows_its_progress(site, monkeypatch, caplog):
    folder, address = site
    caplog.set_level(logging.INFO, "swin_dense")
    monkeypatch.setattr("swin_dense.progress._SECONDS_BETWEEN_LINES", -1)
    torch.save(torch.zeros(600_000), folder / "swin.pth")
    with pytest.raises(WeightsError, match=r"Cannot download .* ended after 1500000 of 240"):
        find_checkpoint(f"{address}/swin.pth?cut")
    assert "Downloading, MB 1/3" in caplog.text
    assert not list(folder.parent.glob("cache/**/*.pth"))


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("lab/swin", None),
        ("lab/swin@v2", "v2"),
        ("hf://lab/swin", None),
        ("hf-hub:lab/swin", None),
        ("https://huggingface.co/lab/swin", None),
    ],
)
def test_hub_ids(source, revision, hub):
    assert find_checkpoint(source).name == "pytorch_model.bin"
    assert set(hub) == {("lab/swin", revision)}


def test_an_unknown_hub_id(hub):
    with pytest.raises(WeightsError, match=r"not a path on this machine.*Not Found\nCheck"):
        find_checkpoint("lab/swim")


@pytest.mark.parametrize("source", ["swin.pth", "lab/swin.pth", "runs/first", "/lab/swin", "~x/y"])
def test_a_mistyped_path_is_not_sent_to_the_hub(source, hub, tmp_path):
    (tmp_path / "runs").mkdir()
    with pytest.raises(WeightsError, match="does not exist"):
        find_checkpoint(source)
    assert not hub


@pytest.mark.parametrize(("source", "cause"), [("", "empty"), ("s3://a/b.pth", "only http")])
def test_other_sources(source, cause):
    with pytest.raises(WeightsError, match=cause):
        find_checkpoint(source)


def test_a_work_folder_gives_its_best_or_its_latest_checkpoint(tmp_path):
    for name in ("iter_100.pth", "iter_20.pth", "best_mIoU_iter_200.pth"):
        (tmp_path / name).touch()
    (tmp_path / "last_checkpoint").write_text("/where/it/was/trained/iter_20.pth")
    (tmp_path / "best_mIoU_iter_300 (copy).pth").touch()
    assert find_checkpoint(tmp_path).name == "best_mIoU_iter_200.pth"
    assert find_checkpoint(tmp_path, latest=True).name == "iter_100.pth"
    for name, epoch, step in [("iter_20", 0, 20), ("iter_100", 1, 100), ("epoch_2", 2, 150)]:
        torch.save({"meta": {"epoch": epoch, "iter": step}}, tmp_path / f"{name}.pth")
    assert find_checkpoint(tmp_path, latest=True).name == "epoch_2.pth"


@pytest.mark.parametrize("pointer", ["/old/b.pth", "C:\\old\\b.pth\r\n", "\ufeffb.pth\n"])
def test_last_checkpoint_chooses_among_other_names(pointer, tmp_path):
    with pytest.raises(WeightsError, match="holds no checkpoint"):
        find_checkpoint(tmp_path)
    (tmp_path / "a.pth").touch()
    assert find_checkpoint(tmp_path).name == "a.pth"
    (tmp_path / "b.pth").touch()
    with pytest.raises(WeightsError, match=r"several weights files \(a\.pth, b\.pth\)"):
        find_checkpoint(tmp_path)
    (tmp_path / "last_checkpoint").write_bytes(pointer.encode())
    assert find_checkpoint(tmp_path).name == "b.pth"


@pytest.mark.parametrize(
    ("arch", "window", "variant", "ending"),
    [
        ("tiny", 12, "v1", "microsoft/swin-tiny-patch4-window7-224"),
        ("base", 16, "v1", "microsoft/swin-base-patch4-window12-384"),
        ("tiny", 7, "v2", "microsoft/swinv2-tiny-patch4-window8-256"),
        ("large", 32, "v2", "microsoft/swinv2-large-patch4-window12to24-192to384-22kto1k-ft"),
        ("tiny", 8, "mixer", "/v1.0.5/swin_mlp_tiny_c24_patch4_window8_256.pth"),
    ],
)
def test_imagenet_weights_have_the_nearest_window(arch, window, variant, ending):
    assert imagenet_source(sizes_of(variant)[arch], window, variant).endswith(ending)
