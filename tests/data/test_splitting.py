"""No image is on two sides of a split, in one run or from one round of labels to the next."""

import json
import pickle
import shutil
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import swin_dense
from swin_dense.data import Split, prepare
from swin_dense.data.description import Instance, Sample
from swin_dense.data.val_choice import Group, choose_val
from swin_dense.errors import DataError
from swin_dense.migrations.splits import split_of_old_run
from tests.data.exports import PHOTOS, as_coco, as_voc, write

ARCHIVES = sorted(Path(__file__).parents[1].glob("release/format_*/*.tar.xz"))


def scene(seed, size=(160, 120)):
    """Smooth patches of colour, as in a photo."""
    random = np.random.default_rng(zlib.crc32(str(seed).encode()))
    patches = random.integers(0, 255, (size[1] // 20, size[0] // 20, 3), np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC)


def frame(video, number):
    return scene(video, (400, 120)).crop((2 * number, 0, 2 * number + 160, 120))


def part_on_a_belt(number):
    random, pixels = np.random.default_rng(number), np.array(scene("belt"))
    x, y = 10 + number * 37 % 130, 10 + number * 53 % 90
    pixels[y : y + 8, x : x + 8] //= 2
    return np.clip(pixels + random.normal(0, 2, pixels.shape), 0, 255).astype(np.uint8)


def yolo(root, images, label="0 0.5 0.5 0.2 0.2"):
    """`images` maps `NAME.SUFFIX`, or `SPLIT/NAME.SUFFIX`, to pixels."""
    write(root / "classes.txt", "cat")
    for name, pixels in images.items():
        write(root / "images" / name, pixels)
        if label is not None:
            write((root / "labels" / name).with_suffix(".txt"), label)
    return root


def photos(numbers, folder=""):
    return {f"{folder}p{n}.png": scene(n) for n in numbers}


def prepared(*roots, **choices):
    return prepare(roots, "detection", roots[0].parent / "out", **choices)


def sides(data):
    """The stems of each split's images, from the files that training loads."""
    images = (json.loads(split.file.read_text())["images"] for split in data.splits.values())
    return [{Path(image["file_name"]).stem for image in each} for each in images]


def said(data):
    return "\n".join(problem.message for problem in data.problems)


def stored(data):
    return Split.from_dict(json.loads(json.dumps(data.split.to_dict())))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sets(st.sampled_from("abcde"), min_size=1, max_size=3), min_size=2, max_size=9))
def test_each_class_is_on_both_sides_where_any_split_has_that(images):
    def is_fair(val):
        train, val = (
            {name for n, names in enumerate(images) if (n in val) == side for name in names}
            for side in (False, True)
        )
        repeated = {name for name in train | val if sum(name in names for names in images) > 1}
        return bool(val) and repeated <= val <= train

    samples = [Sample(Path(), Path(), instances=[*map(Instance, names)]) for names in images]
    val = choose_val(Group([sample], str(n)) for n, sample in enumerate(samples))
    subsets = ({n for n in range(9) if bits >> n & 1} for bits in range(2 ** len(images)))
    assert is_fair(set(map(samples.index, val))) == any(map(is_fair, subsets))


@pytest.mark.parametrize(
    "ending",
    [
        lambda row, column: f"_{column * 48}_{row * 48}_{column * 48 + 96}_{row * 48 + 64}",
        lambda row, column: f"__1024__{column * 824}___{row * 824}",
        lambda row, column: f"_{row}_{column}",
        lambda row, column: f"-{512 * (row + 2 * column + 1)}-{512 * (3 * row + column + 1)}",
        lambda row, column: f"_x{column * 256}_y{row * 256}",
        lambda row, column: f"_tile{row * 3 + column}",
        lambda row, column: f"_jpg.rf.{row}f{column}",
        lambda row, column: f"_frame_{90 * (row * 3 + column):04}",
        lambda row, column: f"_mp4-{row * 3 + column}_jpg.rf.{column}e{row}",
    ],
)
def test_pieces_stay_together_by_their_names(tmp_path, ending):
    names = [f"field{n}{ending(k // 3, k % 3)}.jpg" for n in range(5) for k in range(6)]
    data = prepared(yolo(tmp_path / "set", {name: scene(name, (40, 40)) for name in names}))
    train, val = ({stem[:6] for stem in side} for side in sides(data))
    assert val and train.isdisjoint(val)


def test_numbered_images_with_one_ending_are_no_slices(tmp_path):
    names = [f"{organ}_{n:03}_0000.jpg" for organ in ("liver", "lung") for n in range(20)]
    _, val = sides(prepared(yolo(tmp_path / "set", {n: scene(n, (40, 40)) for n in names})))
    assert {stem.split("_")[0] for stem in val} == {"liver", "lung"}


def test_copies_stay_together_under_any_name(tmp_path):
    images = photos(range(12))
    images |= {f"same{n}.png": scene(n) for n in range(12)}
    images |= {f"small{n}.jpg": scene(n).resize((80, 60)) for n in range(12)}
    train, val = sides(prepared(yolo(tmp_path / "set", images)))
    numbers = [{stem.lstrip("pasmel") for stem in side} for side in (train, val)]
    assert numbers[1] and numbers[0].isdisjoint(numbers[1]) and len(train | val) == 36


def test_videos_are_told_by_their_pictures_and_one_alone_is_cut_in_time(tmp_path):
    images = {f"img{12 * v + n:03}.jpg": frame(v, 3 * n) for v in range(5) for n in range(12)}
    train, val = (
        {int(s[3:]) // 12 for s in side} for side in sides(prepared(yolo(tmp_path / "a", images)))
    )
    assert val and train.isdisjoint(val)

    data = prepared(yolo(tmp_path / "b", {f"{n}.jpg": frame(0, 2 * n) for n in range(40)}))
    val = set(map(int, sides(data)[1]))
    assert len(val) == 8 == max(val) - min(val) + 1 and "one photo or video only" in said(data)


@pytest.mark.parametrize("stated", [False, True])
def test_parts_on_a_belt_are_still_split(tmp_path, stated):
    folders = ["val/" if n % 5 == 0 else "train/" for n in range(50)]
    images = {f"{folders[n] * stated}part_{n:03}.jpg": part_on_a_belt(n) for n in range(50)}
    data = prepared(yolo(tmp_path / "set", images))
    train, val = sides(data)
    assert len(train | val) == 50 and 6 <= len(val) <= 16
    later = yolo(tmp_path / "later", {f"part_{n:03}.jpg": part_on_a_belt(n) for n in range(50, 60)})
    assert len(*sides(prepared(later, splits=["val"], earlier=stored(data)))) == 10


def test_twins_of_a_stated_val_leave_train(tmp_path):
    images = photos(range(6), "train/") | photos(range(6, 8), "val/")
    images |= {
        "train/again.jpg": scene(6),
        "train/same.png": scene(6),
        "train/p7_tile1.png": scene(9),
    }
    data = prepared(root := yolo(tmp_path / "set", images))
    assert sides(data) == [{f"p{n}" for n in range(6)}, {"p6", "p7"}]
    assert "leave train" in said(data) and ": 3." in said(data)
    assert prepared(root, earlier=stored(data)).fingerprint == data.fingerprint


def test_a_stated_split_that_parts_every_photo_is_cut_again(tmp_path):
    names = [f"{'train' if k else 'val'}/f{n}_tile{k}.png" for n in range(5) for k in range(3)]
    data = prepared(yolo(tmp_path / "set", {name: scene(name) for name in names}))
    train, val = ({stem[:2] for stem in side} for side in sides(data))
    assert len(train | val) == 5 and train.isdisjoint(val) and "is not used" in said(data)
    val = sides(data)[1]
    assert sides(prepared(tmp_path / "set", splits=["val"], earlier=stored(data))) == [val]


def test_images_keep_their_side_as_the_dataset_grows_and_moves(tmp_path):
    first = prepared(yolo(tmp_path / "a", photos(range(10))))
    train, val = sides(first)
    renamed = {f"x{n}.jpg": scene(n) for n in range(40)}
    second = prepared(yolo(tmp_path / "b", renamed), earlier=stored(first))
    now = [{stem.replace("x", "p") for stem in side} for side in sides(second)]
    assert train < now[0] and val < now[1]

    # A round that lacks them does not forget them, nor does a stated val win over them.
    third = prepared(yolo(tmp_path / "c", photos(range(40, 45))), earlier=stored(second))
    stated = yolo(tmp_path / "d", photos(range(10), "val/") | photos([50], "train/"))
    assert sides(prepared(stated, earlier=stored(third))) == [train | {"p50"}, val]
    tested = prepared(stated, splits=["val"], earlier=stored(third))
    assert sides(tested) == [val] and f"): {len(train)}." in said(tested)


def test_a_test_scores_all_that_the_model_has_not_learned(tmp_path):
    root = yolo(tmp_path / "a", photos(range(10)))
    train, val = sides(first := prepared(root))
    for split, expected in dict(val=val, all=val, train=train).items():
        assert sides(prepared(root, splits=[split], earlier=stored(first))) == [expected]
    namesakes = yolo(tmp_path / "b", {f"p{n}.png": scene(n + 20) for n in range(10)})
    assert sides(prepared(namesakes, splits=["val"], earlier=stored(first))) == [train | val]
    learned = yolo(tmp_path / "c", photos(int(stem[1:]) for stem in train))
    with pytest.raises(DataError, match="split='train'"):
        prepared(learned, splits=["val"], earlier=stored(first))


def test_the_commands_hand_the_split_on(cli, tiny_config, tmp_path):
    def used(work_dir, side):
        file = max(work_dir.glob(f"prepared/*/{side}.json"), key=lambda each: each.stat().st_mtime)
        return {Path(each["file_name"]).stem[1:] for each in json.loads(file.read_text())["images"]}

    first, second, tested = (tmp_path / name for name in ("first", "second", "tested"))
    old, new = (
        yolo(tmp_path / "old", photos(range(8))),
        yolo(tmp_path / "new", photos(range(20, 26))),
    )
    train = ["train", tiny_config("faster_rcnn_swin_t_coco"), "--iters", 1, "--image-size", 64]
    cli(*train, "--data", old, "--work-dir", first)
    renamed = yolo(tmp_path / "renamed", {f"x{n}.jpg": scene(n) for n in range(16)})
    shutil.rmtree(old)
    cli(*train, "--data", renamed, "--data", new, "--load-from", first, "--work-dir", second)
    assert used(first, "train") < used(second, "train") and used(first, "val") < used(second, "val")
    checkpoint = shutil.copy(next(second.glob("*.pth")), tmp_path)
    done = cli("test", checkpoint, "--data", renamed, "--work-dir", tested)
    assert used(tested, "val") == used(second, "val") & set(map(str, range(16)))
    assert "was trained on them" in done.output


@pytest.mark.parametrize(
    "damaged", [None, [], {"train": 3}, {"train": [1, "a | 0x0", "a | 1x1 z"], "test": ["a | 1x1"]}]
)
def test_a_damaged_record_is_empty(damaged):
    assert len(Split.from_dict(damaged)) == 0


def test_datasets_in_two_formats_merge_their_classes_by_name(tmp_path):
    first = as_coco(tmp_path / "a", PHOTOS)
    second = yolo(tmp_path / "b", photos(range(10)), "1 0.5 0.5 0.2 0.2\n0 0.2 0.2 0.1 0.1")
    write(second / "classes.txt", "dog\nCat")
    data = prepared(first, second)
    assert data.classes[0] == "cat" and data.classes[3:] == ["dog"] and data.partly_outlined
    train, val = sides(data)
    assert {"a", "b"} < train and {"c"} < val and len(train | val) == 13
    assert data.statistics.class_counts == [len(train) - 1, 1, 1, len(train) - 2]
    result = swin_dense.check([first, as_voc(tmp_path / "c", PHOTOS[:2])])
    assert result.format == "COCO JSON + Pascal VOC XML" and result.splits["train"].images == 4


def test_many_images_without_labels_must_be_explained(tmp_path):
    root = yolo(yolo(tmp_path / "set", photos(range(6))), photos(range(6, 10)), label=None)
    with pytest.raises(DataError, match=r"(?s)4 of the 10.*'background'.*'skip'"):
        prepared(root)
    for choice, count in dict(background=10, skip=6).items():
        assert sum(map(len, sides(prepared(root, unlabelled=choice)))) == count
    assert sum(map(len, sides(prepared(yolo(root, photos(range(6, 10)), label=""))))) == 10


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: f"{path.parent.name}-{path.name}")
@pytest.mark.parametrize("with_folder", [True, False])
def test_an_earlier_releases_run_keeps_its_split(tmp_path, archive, with_folder):
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")

    def names(file):
        content = json.loads(file.read_text())
        records = content.get("images") or content["samples"]
        return sorted(Path(each.get("file_name") or each["image"]).parts[-2:] for each in records)

    (folder,) = tmp_path.glob("run/prepared/train-*")
    released = {side: names(folder / f"{side}.json") for side in ("train", "val")}
    record = dict(data="moved") | ({} if archive.parent.name == "format_1" else dict(legacy=False))
    earlier = split_of_old_run(tmp_path / "run" if with_folder else None, record)
    shutil.rmtree(tmp_path / "run")
    for splits in (["train", "val"], ["val"]):
        choices = dict(splits=splits, earlier=pickle.loads(pickle.dumps(earlier)))
        data = prepare([tmp_path / "data"], archive.name.split(".")[0], tmp_path / "out", **choices)
        assert [names(data.splits[side].file) for side in splits] == [released[s] for s in splits]


def test_sided_classes_are_told_by_name_and_by_place(tmp_path):
    root = yolo(tmp_path / "set", photos(range(24)))
    write(root / "classes.txt", "LeftEar\nRightEar\nport\nstarboard\nbuoy\nturn_right")
    for n in range(24):
        ship, anywhere = 0.2 + n * 7 % 24 / 40, 0.1 + n * 11 % 24 / 30
        places = [anywhere, anywhere, ship - 0.1, ship + 0.1, 1 - anywhere, anywhere]
        rows = (f"{label} {x} 0.5 0.1 0.2" for label, x in enumerate(places))
        write(root / f"labels/p{n}.txt", "\n".join(rows))
    found = prepared(root).statistics
    assert found.mirror_pairs == [("LeftEar", "RightEar")]
    assert found.sided == ["port", "starboard", "turn_right"]
    assert found.boxes[0] == pytest.approx((16, 24, 160, 120)) and found.most_objects == 6

    for n in range(24):
        mask = np.zeros((120, 160), np.uint8)
        mask[:20, 10 + n : 40], mask[50:60, 5 * n : 5 * n + 30] = 1, 2
        write(tmp_path / f"masked/masks/p{n}.png", mask)
        write(tmp_path / f"masked/images/p{n}.png", scene(n))
    found = prepare([tmp_path / "masked"], "segmentation", tmp_path / "out").statistics
    assert found.sided == ["1"] and (30, 10, 160, 120) in found.boxes
