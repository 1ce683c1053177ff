"""A folder is read only where one reading explains it. A stop prints the commands that do."""

import numpy as np
import pytest

from tests.data.exports import read
from tests.data.layouts import (
    binary,
    blurred,
    check,
    coco,
    drawing,
    label_maps,
    lay_out,
    numbered,
    offered,
    photo,
    rows,
    summary,
    three_classes,
    voc,
)

IMAGES = {"images/p{n}.jpg": photo}


def disc(n):
    return np.pad(np.full((60, 92), 255, np.uint8), 2)


def assert_each_image_has_its_mask(root, **options):
    classes, found = label_maps(root, **options)
    assert classes == ["background", "foreground"]
    assert np.array_equal([*found.values()], [binary(n, 1) for n in range(6)])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/images/Eye_{n}L.jpg", "{split}/masks/Eye_{n}L_1stHO.png"),
        ("Training_Input/ISIC_{n}.jpg", "Training_GroundTruth/ISIC_{n}_segmentation.png"),
        ("ortho/area_2_{n}_RGB.tif", "Labels_all/area_2_{n}_label.tif"),
        ("img/frame_{n}.png", "ann/truth_{n}.png"),
        ("01/t00{n}.tif", "01_GT/SEG/man_seg00{n}.tif"),
        ("images/{n}a.png", "masks/{n}b.png"),
        ("{n}_sat.jpg", "{n}_mask.png"),
        ("imagesTr/case_{n}_0000.png", "labelsTr/case_{n}.png"),
        ("img_cat_{n}.jpg", "mask_cat_{n}.png"),
        ("case{n}/scan{n}.png", "case{n}/mask.png"),
    ],
)
def test_masks_pair_by_a_shared_name_or_number(tmp_path, image, mask):
    assert_each_image_has_its_mask(lay_out(tmp_path, {image: photo, mask: binary}))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("Bilder/b{n}.jpg", "Masken/b{n}.png"),
        ("{split}/rgb/{n}.png", "{split}/truthmap/{n}.png"),
        ("p{n}.jpg", "p{n}.png"),
    ],
)
def test_masks_without_a_usual_name_are_asked_for(tmp_path, image, mask):
    root = lay_out(tmp_path, {image: photo, mask: binary})
    assert_each_image_has_its_mask(root, **offered(check(root))[0])


@pytest.mark.parametrize(
    ("image", "right", "other"),
    [
        (
            "t/images/{n}_training.tif",
            "t/1st_manual/{n}_manual1.gif",
            "t/mask/{n}_training_mask.gif",
        ),
        ("{split}/images/{n}.jpg", "{split}/manual/{n}.png", "{split}/mask/{n}_mask.png"),
        ("Eye_{n}L.jpg", "Eye_{n}L_1stHO.png", "Eye_{n}L_2ndHO.png"),
        ("images/{n}.jpg", "labels/{n}.png", "masks/{n}.png"),
    ],
)
def test_two_sets_of_masks_stop(tmp_path, image, right, other):
    root = lay_out(tmp_path, {image: photo, right: binary, other: disc})
    first, *_, second = offered(check(root))
    assert_each_image_has_its_mask(root, **first)
    assert all(np.array_equal(each, disc(0) > 0) for each in label_maps(root, **second)[1].values())


def test_two_sets_of_images_stop(tmp_path):
    files = {
        "{split}/A/{n}.png": photo,
        "{split}/B/{n}.png": photo,
        "{split}/label/{n}.png": binary,
    }
    root = lay_out(tmp_path, files)
    for options, name in zip(offered(check(root)), "AB", strict=True):
        assert options["images"].endswith(name)
        assert summary(check(root, **options))[1] == dict(train=4, val=2)


def test_images_and_labels_need_no_common_folder(tmp_path):
    root = lay_out(
        tmp_path, {"a/b/p{n}.jpg": photo, "c/d/e/x_p{n}.png": binary, "f/g.json": coco()}
    )
    assert_each_image_has_its_mask(None, images=root / "a/b", labels=root / "c/d/e")
    assert summary(check(None, images=root / "a/b", labels=root / "f/g.json"))[0] == ["a"]


@pytest.mark.parametrize(
    ("files", "named", "images"),
    [
        (IMAGES | {"a.json": coco(), "more/q{n}.jpg": photo}, "more: 6 unlabelled images", [6]),
        (IMAGES | {"masks/p{n}.png@0-2": binary}, "3 unlabelled images, such as p3.jpg", [3]),
        (IMAGES | {"a.json": coco(bbox=[1, 1, 9, 9]), "xml/p{n}.xml": voc()}, "differ", [6, 6]),
        (IMAGES | {"v1.json": coco(), "v2.json": coco(range(4))}, "v1.json and v2.json", [6]),
    ],
)
def test_what_a_reading_leaves_open_stops(tmp_path, files, named, images):
    root = lay_out(tmp_path, files)
    result = check(root)
    assert named in str(result)
    settled = [summary(check(root, **options))[1] for options in offered(result)]
    assert [sum(splits.values()) for splits in settled] == images


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"xml/p{n}.xml": voc()}, "xml (Pascal VOC XML) repeat those that are read"),
        ({"images/logo.png": photo}, "images/logo.png"),
        ({"unlabeled2017/u{n}.jpg": photo}, "no label file mentions, which are left out: 6"),
        ({"found.json": [dict(image_id=1, score=1)]}, "found.json: COCO results"),
        ({"overlays/p{n}.jpg": photo}, "pictures of labels that are not read: 6"),
        ({"a.json": coco(id=1)}, "repeated annotation ids"),
    ],
)
def test_harmless_extras_are_named(tmp_path, more, said):
    result = check(lay_out(tmp_path, IMAGES | {"a.json": coco()} | more))
    assert result.ok and said in str(result)
    assert sum(split.instances for split in result.splits.values()) == 6


@pytest.mark.parametrize(
    "files",
    [
        {"rgb/{n}.png": photo, "depth/{n}.png": lambda n: photo(n)[..., 0]},
        {"a/p{n}.jpg": photo, "b/q{n}.jpg": photo, "y/p{n}.npy": ""},
        {"a/{n}.jpg": photo, "b/1{n}.jpg": photo, "train.csv": rows("id,label", "{n},cat")},
        {"a/p{n}.tif": photo, "b/q{n}.tif": photo, "x.json": dict(type="FeatureCollection")},
        {"a/p{n}.png": photo, "b/p{n}.jpg": drawing},
        {"a/p{n}.tif": photo, "b/q{n}.tif": photo, "a/p{n}.roi": "Iout"},
        {"a/p{n}.jpg": photo, "b/q{n}.jpg": photo, "labels.xlsx": "PK"},
        {"a/p{n}.jpg": photo, "b/q{n}.jpg": photo, "faces_gt.txt": "a/p0.jpg\n1\n4 3 12 14"},
        {"a/p{n}.jpg": photo, "b/q{n}.jpg": photo, "c/r{n}.HEIC": "ftyp"},
        {"a/p{n}.jpg": photo, "unlabeled/q{n}.jpg": photo},
    ],
)
def test_folders_are_classes_only_where_nothing_looks_like_a_label(tmp_path, files):
    root = lay_out(tmp_path, files)
    assert "could be a folder per class" in str(result := check(root))
    classes = sorted(name.split("/")[0] for name in list(files)[:2])
    assert summary(check(root, **offered(result)[-1]))[0] == classes


@pytest.mark.parametrize(
    ("classes", "content", "more"),
    [
        (["cat", "dog"], photo, {"LICENSE.txt": rows("", "cat/{n}.png CC-BY by its author")}),
        (["cat", "dog"], photo, {"list.csv": rows("file,label", "{n}.png,dog")}),
        (["cat", "dog"], photo, {"cat/{n}.xmp": "<x/>", "labels.json": {0: "cat", 1: "dog"}}),
        (["mask", "no_mask"], photo, {}),
        (["gloves", "hats", "masks"], photo, {}),
        (["0", "1"], binary, {}),
        (["circle", "square"], drawing, {}),
    ],
)
def test_classes_that_only_resemble_labels(tmp_path, classes, content, more):
    root = lay_out(tmp_path, {f"{name}/{{n}}.png": content for name in classes} | more)
    assert summary(check(root))[0] == classes


def test_black_and_white_scans_are_a_class(tmp_path):
    root = lay_out(tmp_path, {"letter/l{n}.png": binary, "photo/p{n}.jpg": photo})
    assert summary(check(root))[0] == ["letter", "photo"]
    assert offered(check(root, task="segmentation"))[0]["labels"].endswith("letter")


@pytest.mark.parametrize("above", ["{split}_set", "seg_{split}/seg_{split}", "data/{split}"])
def test_folders_above_the_classes_are_no_classes(tmp_path, above):
    files = {f"{above}/{name}/{{n}}.png": photo for name in ("cat", "dog")} | {"README": ""}
    result = check(root := lay_out(tmp_path, files))
    result = result if result.ok else check(root, **offered(result)[0])
    assert summary(result) == (["cat", "dog"], dict(train=8, val=4))


def test_a_train_folder_without_masks_is_not_trained_on(tmp_path):
    files = {"train/g{n}.png": photo, "test/p{n}.png": photo, "masks/p{n}.png": binary}
    assert "no labelled train split" in str(check(lay_out(tmp_path, files)))


def test_lists_may_name_the_folders_of_sequences(tmp_path):
    files = {"ImageSets/2017/train.txt": "bear", "ImageSets/2017/val.txt": "bus"}
    for name in ("bear", "bus"):
        files |= {f"JPEGImages/{name}/{{n}}.jpg": photo, f"Annotations/{name}/{{n}}.png": binary}
    assert summary(check(lay_out(tmp_path, files)))[1] == dict(train=6, val=6)


def test_names_that_suggest_a_split_are_named(tmp_path):
    files = {"{split}_{n}.png": photo, "{split}_{n}_mask.png": binary}
    assert "mixed with train: 2." in str(check(lay_out(tmp_path, files)))


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("labels/p{n}.geojson", {}, "GeoJSON"),
        ("roofs.shp", "", "a shapefile"),
        ("masks/p{n}.npy", "", "NumPy arrays"),
        ("label_2/p{n}.txt", "Car" + " 1.5" * 14, "KITTI"),
        ("labelTxt/p{n}.txt", "gsd:0.1\n1 1 9 1 9 9 1 9 plane 0", "DOTA"),
        ("annotations/p{n}.txt", "1,1,9,9,1,4,0,0\n", "VisDrone"),
        ("ann/p{n}.jpg.json", dict(objects=[dict(classTitle="a")]), "Supervisely"),
        ("a.json", [dict(image="p0.jpg", annotations=[dict(coordinates={})])], "Create ML"),
        ("a.csv", rows("ImageId,EncodedPixels", "p{n}.jpg,1 5"), "run-length"),
        ("a.xml", '<annotations><track id="0"/></annotations>', "CVAT for video"),
    ],
)
def test_formats_that_are_not_read_are_named(tmp_path, file, content, name):
    result = check(lay_out(tmp_path, IMAGES | {file: content}))
    assert not result.ok and name in str(result) and file.format(n=0) in str(result)


def colour_ids(n):
    colours = np.random.default_rng(n).integers(20, 255, (3, 3), np.uint8)
    return (colours * np.uint8([[0], [1], [1]]))[numbered(n)]


def unique_ids(n):
    return numbered(n).astype(np.uint16) * (300 + n)


@pytest.mark.parametrize("ids", [numbered, colour_ids, unique_ids])
def test_masks_that_number_their_objects(tmp_path, ids):
    prose = 'Image filename : "p.jpg"\nImage size (X x Y x C) : 96 x 64 x 3'
    root = lay_out(tmp_path, IMAGES | {"masks/p{n}_mask.png": ids, "Annotation/p{n}.txt": prose})
    assert "may be the ids of objects" in str(check(root))
    found = check(root, task="detection")
    assert summary(found)[0] == ["object"]
    assert sum(split.instances for split in found.splits.values()) == 9


@pytest.mark.parametrize(
    ("values", "listed"),
    [
        ([0, 2, 1], {"classes.txt": "background\ncat\ndog"}),
        (
            [[0, 0, 0], [9, 99, 9], [99, 9, 9]],
            {"labelmap.txt": "background:0,0,0::\ncat:99,9,9::\ndog:9,99,9::"},
        ),
    ],
)
def test_class_masks_give_numbered_objects_their_classes(tmp_path, values, listed):
    files = {
        "SegmentationObject/p{n}.png": numbered,
        "SegmentationClass/p{n}.png": lambda n: np.uint8(values)[numbered(n)],
    }
    found = check(lay_out(tmp_path, IMAGES | files | listed), task="detection")
    counts = [split.per_class for split in found.splits.values()]
    assert {name: sum(each[name] for each in counts) for name in found.classes} == dict(
        cat=3, dog=6
    )


@pytest.mark.parametrize("mask", [three_classes, blurred, lambda n: binary(n, 19) + 7])
def test_masks_of_classes_are_not_taken_for_objects(tmp_path, mask):
    result = check(lay_out(tmp_path, IMAGES | {"masks/p{n}.png": mask}), task="detection")
    assert not result.ok and "a class for each pixel" in str(result)


def other_square(n):
    return np.roll(binary(n), 45, axis=1)


@pytest.mark.parametrize(
    "mask",
    ["masks/%s/p{n}.png", "masks/p{n}_%s.png", "masks/p{n}/%s.png", "masks/p{n}_%s_mask.png"],
)
def test_a_mask_for_each_class(tmp_path, mask):
    files = {mask % "table": disc, mask % "cup" + "@0-4": binary}
    classes, found = label_maps(lay_out(tmp_path, IMAGES | files))
    assert classes == ["background", "cup", "table"]
    expected = [np.where(binary(n) * (n < 5), 1, 2 * (disc(n) > 0)) for n in range(6)]
    assert np.array_equal([*found.values()], expected)


@pytest.mark.parametrize(
    ("image", "mask", "name"),
    [
        ("s{n}/images/s{n}.png", "s{n}/masks/ab%d{n}.png", "object"),
        ("images/p{n}.jpg", "masks/p{n}/%d.png", "object"),
        ("images/p{n}.jpg", "masks/p{n}_mask_%d.png", "object"),
        ("images/p{n}.jpg", "masks/p{n}_cell_%d.png", "cell"),
    ],
)
def test_a_mask_for_each_object(tmp_path, image, mask, name):
    root = lay_out(tmp_path, {image: photo, mask % 1: binary, mask % 2: other_square})
    first = min(read(root, task="detection")[0].samples, key=lambda sample: sample.image)
    boxes = [(each.name, each.box) for each in first.instances]
    assert boxes == [(name, [20, 10, 30, 30]), (name, [65, 10, 30, 30])]


@pytest.mark.parametrize("mask", ["masks/%s/p{n}.png", "masks/p{n}_%s.png"])
def test_two_versions_of_one_region_are_not_two_classes(tmp_path, mask):
    root = lay_out(tmp_path, IMAGES | {mask % "amy": binary, mask % "bob": lambda n: binary(n + 2)})
    assert_each_image_has_its_mask(root, **offered(check(root))[0])


def test_namesakes_in_many_folders_meet_their_own_labels(tmp_path):
    files = {}
    for video in range(6):
        files[f"images/v{video}/{{n}}.jpg@0-1"] = photo
        files[f"labels/v{video}/{{n}}.txt@0-1"] = f"{video} .5 .5 .2 .2"
    samples = read(lay_out(tmp_path, files))[0].samples
    assert [f"v{s.instances[0].name}" for s in samples] == [s.image.parent.name for s in samples]
    assert len(samples) == 12


YOLO = {"b/images/q{n}.jpg": photo, "b/labels/q{n}.txt": "0 .5 .5 .2 .2"}
NAMED_YOLO = {name.replace("b/", "a/"): each for name, each in YOLO.items()} | {
    "a/classes.txt": "x"
}


@pytest.mark.parametrize(
    "files",
    [
        YOLO | {"a/p{n}.jpg": photo, "a/all.json": coco()},
        YOLO | {"a/p{n}.jpg@0-1": photo, "a/p{n}_mask.png@0-1": binary},
        YOLO | NAMED_YOLO,
        YOLO | NAMED_YOLO | {"b/classes.txt": "y"},
        {f"{top}/{name}/{{n}}.jpg": photo for top in "ab" for name in ("cat", "dog")},
    ],
)
def test_two_datasets_side_by_side_stop(tmp_path, files):
    result = check(root := lay_out(tmp_path, files))
    assert not result.ok and "holds 2 datasets side by side" in str(result)
    assert f"--data {root / 'a'} --data {root / 'b'}" in str(result)


def test_a_datasets_name_may_hold_the_word_label(tmp_path):
    files = YOLO | {"label_studio/p{n}.jpg": photo, "label_studio/result.json": coco()}
    assert "label_studio: COCO JSON, with 6 images" in str(check(lay_out(tmp_path, files)))


def test_two_datasets_that_agree_are_named_and_read_as_one(tmp_path):
    result = check(lay_out(tmp_path, YOLO | NAMED_YOLO | {"b/classes.txt": "x"}))
    assert sum(summary(result)[1].values()) == 12 and "a, b are datasets side by side" in str(
        result
    )
