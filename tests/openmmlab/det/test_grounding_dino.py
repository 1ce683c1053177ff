"""Detection by name, against transformers' model and mmdet's layers, and through the commands."""

import copy
import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from mmdet.models.utils.vlfuse_helper import BiMultiHeadAttention
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from PIL import Image
from safetensors.torch import load_file, save_file

import swin_dense as sd
from benchmarks import grounding_dino as oracle
from swin_dense.config.files import load_config, save_config
from swin_dense.errors import CheckpointError, ConfigError, WeightsError
from swin_dense.inference.loading import load_model
from swin_dense.openmmlab.det.grounding_dino import FoldedBiAttention
from swin_dense.openmmlab.det.text_encoder import ClassNameEncoder
from tests.configs.models import build
from tests.training.engine.runs import assert_identical, metrics, options

NAME = oracle.CONFIG
BERT = dict(vocab_size=1100, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
SWIN = dict(embed_dim=32, depths=[1, 1, 2, 1], num_heads=[1, 2, 4, 8], out_indices=[2, 3, 4])
SLIM = dict(
    text_config=dict(BERT, model_type="bert", intermediate_size=128),
    backbone_config=dict(SWIN, model_type="swin"),
    **dict(num_queries=30, encoder_layers=2, decoder_layers=2),
    **dict(encoder_ffn_dim=128, decoder_ffn_dim=128),
)
MANY = [f"{first} {second}" for first in oracle.COCO[:12] for second in oracle.COCO[14:24]]


@pytest.fixture(scope="module")
def config(tiny_config, tmp_path_factory):
    cfg = load_config(tiny_config(NAME))
    cfg.model.encoder.text_layer_cfg.ffn_cfg.feedforward_channels = 64
    cfg.model.neck.norm_cfg.num_groups = 32  # transformers has no settings for these two
    path = tmp_path_factory.mktemp("config") / f"{NAME}.py"
    save_config(cfg, path)
    return path


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder like the Hub's, and transformers' model that wrote it."""
    folder = tmp_path_factory.mktemp("hub")
    return folder, oracle.publish_random_model(folder, **SLIM)


@pytest.fixture(scope="module")
def picture(shapes):
    return np.asarray(Image.open(min(shapes.glob("val/**/*.png"))).convert("RGB").resize((150, 99)))


@pytest.fixture(scope="module")
def prompted(published, config):
    return lambda names: load_model(str(published[0]), config, "cpu", prompt=names)


def find(model, picture):
    return model.run([model.prepare(picture, native_size=True)], 0)[0]


def labelled(names, labels):
    meta = dict(img_shape=(64, 64), batch_input_shape=(64, 64), text=names)
    boxes = torch.tensor([[4.0, 4, 30, 30]]) + 5 * torch.arange(len(labels))[:, None]
    objects = InstanceData(bboxes=boxes, labels=torch.tensor(labels))
    return DetDataSample(metainfo=meta, gt_instances=objects)


def expected(published, model, picture, names):
    image = oracle.network_input(model, picture, native_size=True)["inputs"]
    text = oracle.tokenize(published[0], names)
    return oracle.their_detections(published[1], text, image, picture.shape)


@pytest.mark.parametrize(
    ("names", "as_read"),
    [
        (["traffic cone", "pallet", "bat (animal)"],) * 2,
        (["St. Bernard", "Café_Table?", "type"], ["st bernard", "cafe table", "type"]),
    ],
)
def test_boxes_and_scores_equal_transformers(published, prompted, picture, names, as_read):
    model = prompted(names)
    found = find(model, picture)
    assert found.class_names == tuple(names) and len(found) == 30 and np.ptp(found.scores) > 0.01
    box, score = oracle.differences(found, *expected(published, model, picture, as_read))
    assert box < 0.01 and score < 1e-4


def test_a_long_list_runs_in_parts_and_is_encoded_once(published, prompted, picture):
    model, passes = prompted(MANY), []
    model.model.language_model.layers[0].register_forward_hook(lambda *_: passes.append("text"))
    model.model.backbone.register_forward_hook(lambda *_: passes.append("image"))
    find(model, picture)
    found = find(model, picture)
    assert passes == ["image", "text", "text", "image"]

    parts = model.model.language_model(MANY).parts
    assert [label for part in parts for label in part.labels] == [*range(len(MANY))]
    assert len(parts) == 2 and 250 < len(parts[0].features) <= 256
    boxes, scores = zip(
        *(expected(published, model, picture, [MANY[n] for n in p.labels]) for p in parts),
        strict=True,
    )
    box, score = oracle.differences(found, torch.cat(boxes), torch.block_diag(*scores))
    assert box < 0.01 and score < 1e-4


def test_folded_attention_equals_mmdets_with_padding_and_gradients():
    torch.manual_seed(0)
    theirs = BiMultiHeadAttention(24, 16, 64, 4, dropout=0.0).double()
    for weight in theirs.parameters():
        weight.data.normal_(std=0.3)
    ours = copy.deepcopy(theirs)
    ours.__class__ = FoldedBiAttention
    image, text = torch.randn(2, 50, 24).double(), torch.randn(2, 7, 16).double()
    padding = torch.arange(50) >= torch.tensor([[50], [31]])
    results = []
    for layer in (ours, theirs):
        outputs = layer(image, text, padding)
        loss = sum(output.square().sum() for output in outputs)
        results.append((outputs, torch.autograd.grad(loss, [*layer.parameters()])))
    torch.testing.assert_close(*results)


def test_mmdets_checkpoint_loads_and_gives_mmdets_losses(published, config, tmp_path):
    published[1].model.text_backbone.save_pretrained(tmp_path / "bert")
    for folder in (tmp_path, tmp_path / "bert"):
        shutil.copy(published[0] / "vocab.txt", folder)
    cfg = load_config(config)
    bert = dict(type="BertModel", name=str(tmp_path / "bert"), pad_to_max=False)
    bert.update(use_sub_sentence_represent=True, special_tokens_list=["[CLS]", "[SEP]", ".", "?"])
    cfg.model.update(type="GroundingDINO")
    cfg.model.language_model, cfg.model.bbox_head.num_classes = bert, 3
    theirs = build(cfg)
    for weight in theirs.parameters():
        weight.data = weight.nan_to_num().clamp(-3, 3) + 0.02 * torch.randn_like(weight)
    torch.save(dict(state_dict=theirs.state_dict()), tmp_path / "theirs.pth")
    ours = load_model(tmp_path / "theirs.pth", config, "cpu").model

    images, losses = torch.randn(2, 3, 64, 64), []
    for model in (ours, theirs):
        samples = [labelled(("cat", "traffic cone", "dog"), labels) for labels in ([2, 1], [0])]
        samples[1].set_metainfo(dict(img_shape=(48, 64)))
        model.training = True  # without any layer's dropout
        terms = model.loss(images, samples)
        losses.append({key: terms[key] for key in terms if "dn_" not in key})  # those are random
    assert len(losses[0]) == 9
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)


def test_training_on_a_long_list_aims_each_box_at_its_own_name(prompted, monkeypatch):
    model, sample = prompted(MANY).model.train(), labelled(MANY, [119, 3, 119])
    boxes, labels = sample.gt_instances.bboxes, sample.gt_instances.labels
    seen, upstream = [], model._transform
    monkeypatch.setattr(model, "_transform", lambda *args: seen.append(args) or upstream(*args))
    assert model.parse_losses(model.loss(torch.randn(1, 3, 64, 64), [sample]))[0].isfinite()
    ((_, prompt, (target,)),) = seen
    assert torch.equal(target.gt_instances.bboxes, boxes) and len(prompt.labels) > 70
    for label, tokens in zip(labels, target.gt_instances.positive_maps, strict=True):
        alone = model.language_model([MANY[label]]).parts[0].features[1:-2]
        torch.testing.assert_close(prompt.features[tokens.nonzero()[:, 0]], alone)
    assert sample.gt_instances.labels.tolist() == [119, 3, 119]


def test_names_that_the_encoder_would_confuse_or_cut_are_refused(prompted):
    encoder = prompted(["cat"]).model.language_model
    first, second = (encoder([name]).parts[0].features for name in ("安全帽", "反光衣"))
    assert not torch.allclose(first, second)
    with pytest.raises(ConfigError, match="'Cat' and 'cat'"):
        encoder(["Cat", "dog", "cat"])
    with pytest.raises(ConfigError, match="has 254 tokens"):
        encoder(["cat " * 254])
    with pytest.raises(ConfigError, match=r"cannot look for '安全帽'.*English"):
        prompted(["cat", "安全帽"])
    with pytest.raises(ConfigError, match=r"cannot look for 'dog'.*knows only cat"):
        ClassNameEncoder(50, 8, 1, 1, 8).require_readable(["cat", "dog"], ["cat"])


def test_other_spellings_of_the_published_files(published, config, picture, tmp_path):
    folder = Path(shutil.copytree(published[0], tmp_path / "copy"))

    def scores():
        return find(load_model(str(folder), config, "cpu", prompt=["cat"]), picture).scores

    usual, weights = scores(), load_file(folder / "model.safetensors")
    (folder / "vocab.txt").write_text("[UNK]\ncat\n")
    with pytest.raises(WeightsError, match=r"vocab\.txt does not suit.*2 tokens"):
        scores()
    (folder / "vocab.txt").unlink()
    with pytest.raises(WeightsError, match="without its tokenizer's vocabulary"):
        scores()
    # transformers 5 saves tokenizer.json alone, and an earlier one kept another name of the head.
    oracle.transformers.BertTokenizer.from_pretrained(published[0]).save_pretrained(folder)
    (folder / "vocab.txt").unlink(missing_ok=True)
    others = {
        key: value.clone() for key, value in weights.items() if ".bbox_embed" not in f".{key}"
    }
    head = published[1].bbox_embed[0].state_dict(prefix="model.decoder.bbox_embed.0.")
    save_file(others | head, folder / "model.safetensors")
    assert np.array_equal(scores(), usual)
    save_file(others | {"class_embed.0.bias": torch.zeros(1)}, folder / "model.safetensors")
    with pytest.raises(WeightsError, match="MM Grounding DINO"):
        scores()


def test_the_configs_name_fetches_the_model_and_its_vocabulary_alone(
    published, config, picture, tmp_path, monkeypatch
):
    fetched = []

    def download(repository, name, **_):
        fetched.append(f"{repository}/{name}")
        return shutil.copy(published[0] / name, tmp_path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("swin_dense.checkpoints.published.shipped_configs", lambda: {NAME: config})
    predictor = sd.Predictor(NAME, image_size=16)  # which has fewer tokens than there are queries
    assert predictor(picture).class_names == oracle.COCO
    files = ("model.safetensors", "config.json", "vocab.txt")
    assert fetched == [f"IDEA-Research/grounding-dino-tiny/{name}" for name in files]


def test_label_then_train_test_resume_and_ask_for_other_names(
    cli, published, config, shapes, tmp_path
):
    """The commands run without transformers, as for a user."""
    names, labelled = ["traffic cone", "St. Pallet"], tmp_path / "round1"
    flags = ["--config", config, "--image-size", 64, "--score-thr", 0, "--max-dets", 3]
    flags += ["--classes", *names, "--save-labels", "coco", "--out", labelled]
    cli("predict", published[0], shapes / "train", *flags)

    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train = ["train", config, "--data", labelled, "--load-from", published[0], "--seed", 0]
    train += ["--iters", 2, "--image-size", 64, "--recipe", "finetune"]
    train += options(
        "default_hooks.checkpoint.interval=1", "default_hooks.checkpoint.max_keep_ckpts=2"
    )
    output = cli(*train, "--work-dir", whole).output
    assert not any(word in output for word in ("fresh", "reset", "lacks", "--config")), output
    shutil.copytree(whole, parts)
    (parts / "iter_2.pth").unlink()
    assert "after step 1" in cli(*train, "--work-dir", parts, "--resume").output
    assert_identical(parts / "iter_2.pth", whole / "iter_2.pth")

    assert "no score" in output and metrics(whole) == {}  # nobody has corrected the labels
    assert "cone" in sd.evaluate(whole, data=shapes).per_class
    alone = shutil.copy(whole / "iter_2.pth", tmp_path)  # with no vocabulary beside it
    assert sd.Predictor(alone).class_names == tuple(names)
    cli("predict", alone, shapes / "val", "--classes", "zebra", "--out", tmp_path / "found")
    assert json.loads((tmp_path / "found/predictions.json").read_text())["classes"] == ["zebra"]
    with pytest.raises(ConfigError, match="no ONNX form for its architecture, PromptedGrounding"):
        sd.export(alone, tmp_path / "model.onnx")

    content = torch.load(alone)
    fetching = dict(type="BertModel", name=str(published[0]))
    content["swin_dense"]["config"]["model"]["language_model"] = fetching
    torch.save(content, alone)
    with pytest.raises(CheckpointError, match="'BertModel'"):
        sd.Predictor(alone)
