"""The fields with which each tool changes a class, a shape, or the image that a label is for."""

import numpy as np
import pytest
from PIL import Image

from swin_dense.data.reading import read_dataset
from swin_dense.errors import DataError
from swin_dense.images import rle
from tests.data.layouts import HEIGHT, WIDTH, binary, coco, lay_out, photo, three_classes

IMAGES = {"images/p{n}.jpg": photo}
BOX = dict(x=12.5, y=12.5, width=25, height=25, original_width=WIDTH, original_height=HEIGHT)
ROW = "0 .25 .25 .25 .25"
LABEL_STUDIO = dict(contributor="Label Studio")


def read(tmp_path, files, task=None):
    """The labels as they are stated, and the problems as one text."""
    root = lay_out(tmp_path, files)
    dataset, problems = read_dataset(root, scratch=tmp_path / "scratch", task=task)
    return dataset, "\n".join(map(str, problems.report(["train", "val"], others=True)))


def names_in(dataset):
    return {s.image.stem: [each.name for each in s.instances] for s in dataset.samples}


def each_image(*names):
    return {f"p{n}": list(names) for n in range(6)}


def renamed(pattern):
    content = coco()
    for image in content["images"]:
        image["file_name"] = pattern.format(n=image["id"])
    return content


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("images/p{n}.jpg", {"result.json": renamed("images\\0a1b2c3d-p{n}.jpg")}),
        ("images/p{n}.jpg", {"result.json": renamed("images/99ffee00__0a1b2c3d-p{n}.jpg")}),
        ("images/99ffee00__p{n}.jpg", {"result.json": renamed("https://host/p{n}.jpg?key=a/b")}),
        ("my photos/é {n}.jpg", {"result.json": renamed("/data/local-files/?d=%C3%A9%20{n}.jpg")}),
        ("images/é {n}.jpg", {"labels/%C3%A9%20{n}.txt": ROW}),
        ("images/p{n}.jpg", {"labels/0a1b2c3d-p{n}.txt": ROW}),
        ("images/p{n}.jpg", {"labels/photos%5Cp{n}.txt": ROW}),
        ("images/p{n}.jpg", {"labels/p{n}.jpg.txt": ROW, "masks/p{n}.jpg.png": binary}),
    ],
)
def test_labels_find_their_image_under_a_tools_name_for_it(tmp_path, image, labels):
    dataset, problems = read(tmp_path, {image: photo} | labels)
    expected = [tmp_path / "set" / image.format(n=n) for n in range(6)]
    assert [(s.image, len(s.instances)) for s in dataset.samples] == [(i, 1) for i in expected]
    assert "error" not in problems


def test_two_uploads_of_one_name_are_not_merged(tmp_path):
    content = coco(range(2))
    for image, prefix in zip(content["images"], ("0a1b2c3d", "4e5f6a7b"), strict=True):
        image["file_name"] = f"{prefix}-p0.jpg"
    assert "error: Labels that fit" in read(tmp_path, {"p0.jpg": photo, "a.json": content})[1]


def test_json_min_repeats_a_region_for_each_tool(tmp_path):
    second = BOX | dict(x=50)
    tools = dict(
        box=[BOX, second], label=[second | dict(labels=["dog"]), BOX | dict(labels=["cat"])]
    )
    tasks = [dict(id=n, image=f"p{n}.jpg", annotation_id=n + 1, **tools) for n in range(4)]
    tasks += [dict(id=4, image="p4.jpg", annotation_id=5), dict(id=5, image="p5.jpg", annotator="")]
    dataset = read(tmp_path, IMAGES | {"a.json": tasks})[0]
    assert [(i.name, i.box[0]) for i in dataset.samples[0].instances] == [("cat", 12), ("dog", 48)]
    assert [sample.background for sample in dataset.samples] == [False] * 4 + [True]
    assert [sample.image.name for sample in dataset.unmentioned] == ["p5.jpg"]


def test_a_task_with_several_images_and_a_brush(tmp_path):
    # Written by label-studio-sdk's encoder: two rows of 24 pixels, and one faint pixel elsewhere.
    code = [0, 0, 96, 0, 57, 27, 255, 12, 47, 0, 203, 255, 252, 4, 124, 3, 15, 255, 128, 18, 0, 64]
    code += [0, 224, 125, 99, 191, 254, 62, 6, 0, 0, 8, 0, 64, 1, 128, 81, 204, 185, 192, 0]
    size = dict(original_width=WIDTH, original_height=HEIGHT)
    result = [dict(id="a", item_index=2, value=dict(rle=code, brushlabels=["cat"]), **size)]
    task = dict(data=dict(pages=[f"p{n}.jpg" for n in range(6)]), annotations=[dict(result=result)])
    dataset = read(tmp_path, IMAGES | {"a.json": [task]})[0]
    assert names_in(dataset) == each_image() | dict(p2=["cat"])
    outline = dataset.samples[2].instances[0].outline
    assert (rle.bounds(outline), rle.area(outline)) == ([12, 8, 24, 2], 48)


def test_label_studios_coco_lists_an_image_for_each_annotation(tmp_path):
    content, older = coco() | dict(info=LABEL_STUDIO), coco(range(6, 12), bbox=[6, 6, 25, 15])
    content["images"] += [dict(id=n + 6, file_name=f"p{n}.jpg") for n in range(6)]
    content["annotations"] += older["annotations"]
    dataset, problems = read(tmp_path, IMAGES | {"result.json": content})
    assert [[each.box[0] for each in s.instances] for s in dataset.samples] == [[5]] * 6
    assert "only the latest" in problems


@pytest.mark.parametrize(("listed", "name"), [("dog\ncat", "cat"), ("Hund\nKatze", "Katze")])
def test_label_studios_yolo_has_its_ids_in_the_notes(tmp_path, listed, name):
    notes = dict(categories=[dict(id=7, name="dog"), dict(id=0, name="cat")], info=LABEL_STUDIO)
    files = {"labels/p{n}.txt@0-4": ROW, "labels/p5.txt": "", "classes.txt": listed}
    dataset = read(tmp_path, IMAGES | files | {"notes.json": notes})[0]
    assert names_in(dataset) == each_image(name) | dict(p5=[])
    assert not dataset.samples[5].background  # it writes the same for a task that nobody opened


def test_a_predicted_polygon_ends_in_its_confidence(tmp_path):
    square = "0 .1 .1 .5 .1 .5 .5 .1 .5"
    files = {"labels/p{n}.txt@0-4": f"{square} .9", "labels/p5.txt": f"{square}\n{square} .9"}
    dataset, problems = read(tmp_path, IMAGES | files)
    assert dataset.samples[0].instances[0].outline == [[0.1, 0.1, 0.5, 0.1, 0.5, 0.5, 0.1, 0.5]]
    assert "confidence score" in problems and "p5.txt: line 2: 9 numbers" in problems


@pytest.mark.parametrize(
    ("fields", "crowd"),
    [
        (dict(attributes=dict(occluded=False)), False),
        (dict(attributes=dict(iscrowd=True)), True),
        ({}, True),
    ],
)
def test_cvats_brushed_masks_are_no_crowds(tmp_path, fields, crowd):
    content = coco(segmentation=rle.encode(binary(0) > 0), iscrowd=1, **fields)
    samples = read(tmp_path, IMAGES | {"a.json": content})[0].samples
    assert [each.crowd for sample in samples for each in sample.instances] == [crowd] * 6


def test_cvats_subsets_have_the_same_file_names(tmp_path):
    files = {}
    for subset in ("batch1", "batch10", "val"):
        files |= {
            f"images/{subset}/p{{n}}.jpg": photo,
            f"annotations/instances_{subset}.json": coco(),
        }
        files |= {f"gtFine/{subset}/p{{n}}_gtFine_labelIds.png": lambda n: binary(n, 7)}
    for task, place in (("detection", "instances_{}.json"), ("segmentation", "/{}/")):
        samples = read(tmp_path, files, task)[0].samples
        assert len({sample.image for sample in samples}) == 18
        assert all(place.format(s.image.parent.name) in s.source.as_posix() for s in samples)


def test_cvats_own_road_is_not_cityscapes(tmp_path):
    names = ["background", "30 km/h", *"abcde", "road", "sidewalk"]
    files = {
        "label_colors.txt": "\n".join(f"{n} 0 0 {name}" for n, name in enumerate(names)),
        "gtFine/p{n}_gtFine_labelIds.png": lambda n: binary(n, 1),
    }
    assert [entry.name for entry in read(tmp_path, IMAGES | files)[0].class_list] == names


@pytest.mark.parametrize(
    ("kind", "value", "options", "classes"),
    [
        ("dropdown", "1", {"1": "cat", "2": "dog"}, ["cat", "dog"]),
        ("checkbox", {"c": True}, {"c": "cat"}, ["cat"]),
        ("radio", "cat", {"cat": ""}, ["cat"]),
        ("image", "cat", {"cat": "data:image/png;base64,AAAA"}, ["cat"]),
    ],
)
@pytest.mark.parametrize("in_project", [True, False])
def test_vias_regions_store_an_options_id(tmp_path, kind, value, options, classes, in_project):
    shape = dict(name="rect", x=1, y=1, width=9, height=9)
    regions = [dict(shape_attributes=shape, region_attributes=dict(animal=value))]
    entries = {f"p{n}": dict(filename=f"p{n}.jpg", regions=regions) for n in range(6)}
    attributes = dict(region=dict(animal=dict(type=kind, options=options)), file={})
    project = {"a.json": dict(_via_img_metadata=entries, _via_attributes=attributes)}
    files = project if in_project else {"a.json": entries, "attributes.json": attributes}
    dataset = read(tmp_path, IMAGES | files)[0]
    assert (names_in(dataset), dataset.classes) == (each_image("cat"), classes)


def test_vias_coco_writes_a_box_as_a_polygon(tmp_path):
    content = coco(segmentation=[[5, 5, 30, 5, 30, 20, 5, 20]])
    content["info"] = dict(description="VIA project exported using VGG Image Annotator")
    (instance,) = read(tmp_path, IMAGES | {"a.json": content})[0].samples[0].instances
    assert (instance.box, instance.outline) == ([5, 5, 25, 15], None)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("labelmap.csv", "name,r,g,b\nsky,0,0,0\nroad,9,0,0"),
        ("legend of May.csv", 'Colour;Class\n"(0, 0, 0)";sky\n#090000;road\n;Total'),
        ("colors.csv", "name,r,g,b\n,px,px,px\nsky,0E+00,0,0\nroad,9.0E+00,0,0"),
        ("label_map.txt", "0 sky\n1 road"),
        ("id2label.json", {"1": "road", "0": "sky"}),
        ("class_colors.json", dict(sky=[0, 0, 0], road=[9, 0, 0])),
    ],
)
def test_class_lists_under_other_names(tmp_path, file, content):
    entries = read(tmp_path, IMAGES | {"masks/p{n}.png": binary, file: content})[0].class_list
    assert [(entry.name, entry.value) for entry in entries] == [("sky", 0), ("road", 1)]


def test_text_ids_are_kept(tmp_path):
    content = coco(["007", "a8"])
    samples = read(tmp_path, {"p007.jpg": photo, "pa8.jpg": photo, "a.json": content})[0].samples
    assert [(sample.id, len(sample.instances)) for sample in samples] == [("007", 1), ("a8", 1)]


def panoptic_files():
    """Segments 1 and 2 of `three_classes` are a cat and grass. The rest is void."""
    ids = [0, 5 + 256 * 6 + 256**2 * 7, 9]
    segments = [dict(id=ids[1], category_id=3, iscrowd=0), dict(id=ids[2], category_id=1)]
    content = coco()
    content["categories"] = [dict(id=1, name="grass", isthing=0), dict(id=3, name="cat", isthing=1)]
    content["annotations"] = [
        dict(image_id=n, file_name=f"p{n}.png", segments_info=segments) for n in range(6)
    ]
    colours = np.uint8([[0, 0, 0], [5, 6, 7], [9, 0, 0]])
    return IMAGES | {
        "annotations/panoptic_train.json": content,
        "annotations/panoptic_train/p{n}.png": lambda n: colours[three_classes(n)],
    }


def regions_in(sample):
    return {
        each.name: rle.decode(rle.to_rle(each.outline, HEIGHT, WIDTH)) for each in sample.instances
    }


def test_coco_panoptic_for_each_task(tmp_path):
    dataset, problems = read(tmp_path, panoptic_files(), "panoptic")
    assert (dataset.classes, dataset.stuff_classes, problems) == (["cat", "grass"], ["grass"], "")
    regions = regions_in(dataset.samples[2])
    assert np.array_equal(regions["cat"] + 2 * regions["grass"], three_classes(2))

    things = read(tmp_path, {}, "detection")[0]
    assert (things.classes, names_in(things)) == (["cat"], each_image("cat"))

    pixels = read(tmp_path, {}, "segmentation")[0]
    assert [(e.name, e.value) for e in pixels.class_list] == [("cat", 0), ("grass", 1), (None, 255)]
    painted = np.array(Image.open(pixels.samples[2].mask.path))
    assert np.array_equal(painted, np.uint8([255, 0, 1])[three_classes(2)])

    both = {"annotations/instances_train.json": coco()}
    assert read(tmp_path, both, "segmentation")[0].classes == ["a"]
    assert read(tmp_path, both, "panoptic")[0].classes == ["cat", "grass"]


def test_a_panoptic_map_must_fit_its_segments(tmp_path):
    files = panoptic_files() | {"annotations/panoptic_train/p1.png": np.zeros_like(photo(0))}
    assert "p1.png: no pixel has the segment id" in read(tmp_path, files, "panoptic")[1]


def test_objects_with_semantic_masks_beside_them_are_panoptic(tmp_path):
    objects = {"a.json": coco(segmentation=[[20, 10, 50, 10, 50, 40]])}
    with pytest.raises(DataError, match="semantic masks beside them"):
        read(tmp_path, IMAGES | objects, "panoptic")
    files = {"masks/p{n}.png": three_classes, "classes.txt": "sky\nA\ngrass"}
    dataset, problems = read(tmp_path, files, "panoptic")
    assert (dataset.classes, dataset.stuff_classes) == (["a", "sky", "grass"], ["sky", "grass"])
    assert (names_in(dataset), problems) == (each_image("a", "sky", "grass"), "")
    assert np.array_equal(regions_in(dataset.samples[2])["grass"], three_classes(2) == 2)
