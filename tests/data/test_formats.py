"""Each instance format, clean and as people really save it."""

import base64
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_dense.errors import DataError
from tests.data.exports import (
    CLASSES,
    PHOTOS,
    TRIANGLE,
    WRITERS,
    Photo,
    as_coco,
    as_labelme,
    as_voc,
    as_yolo,
    edit_json,
    objects_in,
    read,
    write,
    write_image,
)

CLEAN = {
    ("train", "a"): [("cat", [2, 3, 20, 20], 200), ("no", [10, 10, 20, 10], 200)],
    ("train", "b"): [(CLASSES[2], [2, 3, 20, 20], 200)],
    ("val", "c"): [(name, [2, 3, 20, 20], 200) for name in CLASSES],
}
each_format = pytest.mark.parametrize("writer", WRITERS)
corner = st.tuples(st.integers(0, 15), st.integers(0, 15), st.integers(2, 14), st.integers(2, 14))
labels = st.lists(st.tuples(st.sampled_from(CLASSES), corner), min_size=1, max_size=4)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(images=st.lists(labels, min_size=2, max_size=4), masks=st.booleans())
def test_the_same_labels_read_back_the_same(tmp_path_factory, images, masks):
    photos, expected = [], {}
    for number, objects in enumerate(images):
        photo = Photo(f"img {number}.v2", "val" if number == 0 else "train", (31 + number, 50))
        photo.objects = [(name, [x, y, x + w, y, x, y + h]) for name, (x, y, w, h) in objects]
        photos.append(photo)
        share = 0.5 if masks else 1
        expected[photo.split, photo.name] = [(n, [*b], share * b[2] * b[3]) for n, b in objects]
    for writer in WRITERS:
        dataset, problems = read(writer(tmp_path_factory.mktemp("set"), photos, masks))
        assert (objects_in(dataset), dataset.classes) == (expected, CLASSES), writer
        assert dataset.has_masks == masks and "error" not in problems


@each_format
def test_as_windows_and_macos_leave_it(writer, tmp_path):
    root = writer(tmp_path / "unzipped/test data", PHOTOS)
    for file in [*root.rglob("*.*")]:
        if file.suffix == ".png":
            file.rename(file.with_suffix(".PNG"))
        else:
            file.write_bytes(
                b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n"
            )
        write(file.with_name(f"._{file.name}"), "\0resource fork")
    dataset, problems = read(tmp_path / "unzipped")
    assert (objects_in(dataset), problems) == (CLEAN, "")


@each_format
def test_missing_and_corrupt_images_are_named(writer, tmp_path):
    root = writer(tmp_path / "set", PHOTOS)
    next(root.rglob("a.png")).unlink()
    cut = next(root.rglob("b.png"))
    cut.write_bytes(cut.read_bytes()[:200])
    problems = read(root)[1]
    assert "error: Labels whose image is missing: 1" in problems
    assert "error: Images that cannot be read: 1" in problems and "b.png" in problems


@pytest.mark.parametrize(
    ("writer", "file"),
    [
        (as_coco, "instances_val.json"),
        (as_labelme, "a.json"),
        (as_voc, "a.xml"),
        (as_yolo, "a.txt"),
    ],
)
def test_a_label_file_that_is_cut_short_is_an_error(writer, file, tmp_path):
    path = next(writer(tmp_path / "set", PHOTOS).rglob(file))
    path.write_bytes(path.read_bytes()[:10])
    problems = read(tmp_path / "set")[1]
    assert problems.startswith("error: Labels that cannot be read") and file in problems


def test_coco_as_scripts_write_it(tmp_path):
    root = as_coco(tmp_path / "set", PHOTOS)

    def loosen(content):
        content["categories"] = [
            dict(id=99, name="cat", supercategory="none"),  # Roboflow's parent
            dict(id=98, name="__background__"),
            *(
                dict(id=str(9 - 2 * i), name=f"{n} ", supercategory="cat")
                for i, n in enumerate(CLASSES)
            ),
        ]
        content["images"][0].update(file_name="D:\\photos\\c.png", width="40", height=None)
        forms = TRIANGLE, [[2, 3], [22, 3], [2, 23]], [[str(value) for value in TRIANGLE]]
        for annotation, form in zip(content["annotations"], forms, strict=True):
            annotation.update(segmentation=form, image_id="0", iscrowd="0", bbox=[])
            annotation["category_id"] = 9.0 - 2 * annotation["category_id"]

    edit_json(root / "annotations/instances_val.json", loosen)
    write(root / "annotations/captions_train.json", dict(images=[], annotations=[]))
    dataset, problems = read(root)
    assert (objects_in(dataset), dataset.classes, problems) == (CLEAN, CLASSES, "")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("3 .5 .5 .2 .2", "there is no class 3"),
        ("0 20 15 8 6", "20 is not a fraction"),
        ("0 .5 .5 .2", "neither a box nor a polygon"),
        ("cat .5 .5 .2 .2", "'cat' is not a number"),
        ("0 .5 .5 nan .2", "'nan' is not a number"),
    ],
)
def test_bad_yolo_lines(tmp_path, line, cause):
    root = as_yolo(tmp_path / "set", PHOTOS)
    write(root / "labels/a/b.txt", f"\n{line}")
    assert "labels/a/b.txt: line 2: " in (problems := read(root)[1]) and cause in problems


def test_yolo_spellings_and_backgrounds(tmp_path):
    root = as_yolo(tmp_path / "set", PHOTOS, masks=False)
    lines = [
        "0\t0.5\t0.5\t0.2\t0.2",
        "0.0 0,5 0,5 0,2 0,2",
        "0,0.5,0.5,0.2,0.2",
        "0 .5 .5 2e-1 .2 .9",
    ]
    write(root / "labels/a/b.txt", "\n".join(lines))
    write_image(root / "images/a/sky.png")
    found = objects_in(read(root)[0])
    assert found["train", "b"] == [("cat", [16, 12, 8, 6], 48)] * 4 and found["train", "sky"] == []


def test_labelme_groups_circles_and_embedded_images(tmp_path):
    root = as_labelme(tmp_path / "set", PHOTOS)
    shapes = [
        dict(label="cat", points=[[0, 0], [4, 0], [0, 4]], group_id=0),
        dict(label="cat", points=[[10, 10], [14, 14]], shape_type="rectangle", group_id=0),
        dict(label="no", points=[[20, 15], [25, 15]], shape_type="circle", group_id=0),
        dict(label="no", points=[[1, 1], [5, 5]], shape_type="line"),
        dict(label="__ignore__", points=[[0, 0], [4, 0], [0, 4]]),
    ]
    pixels = base64.b64encode((root / "train/b.png").read_bytes()).decode()
    (root / "train/b.png").unlink()
    edit_json(
        root / "train/b.json", lambda content: content.update(shapes=shapes, imageData=pixels)
    )
    dataset, problems = read(root)
    group, circle = objects_in(dataset)["train", "b"]
    assert group == ("cat", [0, 0, 14, 14], 24) and circle[1] == [15, 10, 10, 10]
    assert circle[2] == pytest.approx(25 * np.pi, rel=0.01)
    assert "Points and lines" in problems and "error" not in problems


@each_format
def test_a_split_is_made_by_file_name(writer, tmp_path):
    def val_of(root, count):
        photos = [Photo(f"p{number}", objects=[("cat", TRIANGLE)]) for number in range(count)]
        dataset, problems = read(writer(root, photos))
        assert "set aside as val" in problems
        return {sample.image.stem for sample in dataset.splits()["val"]}

    assert len(val_of(tmp_path / "two", 2)) == 1
    assert val_of(tmp_path / "few", 20) == {"p9", "p11", "p17", "p0", "p7"}  # must never change
    assert val_of(tmp_path / "few", 20) <= val_of(tmp_path / "more", 30)


def test_unlabelled_images_and_leaks(tmp_path):
    root = as_coco(tmp_path / "set", PHOTOS)
    write_image(root / "test/new.png")
    write_image(root / "train/forgotten.png")
    shutil.copy(root / "train/a.png", root / "val/c.png")
    dataset, problems = read(root)
    assert not dataset.splits()["test"][0].labelled
    assert "train/forgotten.png" in problems and "train/a.png: a twin of val/c.png" in problems


def test_class_folders(tmp_path):
    for name in ("train/train/1", "train/mask/2", "valid/train/3", "valid/mask/4", "test/5"):
        write_image(tmp_path / f"set/{name}.png")
    dataset, problems = read(tmp_path / "set")
    assert (dataset.task, dataset.classes, problems) == ("classification", ["mask", "train"], "")
    assert [s.label for s in dataset.splits()["val"]] == ["mask", "train"]


def test_refusals(tmp_path):
    write_image(tmp_path / "bare/images/a.png")
    with pytest.raises(DataError, match="1 images but no labels"):
        read(tmp_path / "bare")
    boxes = as_voc(tmp_path / "boxes", PHOTOS, masks=False)
    with pytest.raises(DataError, match="segmentation needs masks"):
        read(boxes, task="segmentation")
    write(boxes / "classes.txt", "\n".join(f"class{number}" for number in range(5001)))
    with pytest.raises(DataError, match="past the limit of 5,000"):
        read(boxes)
