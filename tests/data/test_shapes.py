"""Whatever changes an object's geometry is applied, or named. Values are worked out by hand."""

import math

import numpy as np
import pytest

from swin_dense.images import rle
from tests.data.exports import read
from tests.data.layouts import (
    HEIGHT,
    WIDTH,
    binary,
    check,
    coco,
    label_maps,
    lay_out,
    offered,
    photo,
    rows,
    summary,
    voc,
)

IMAGES = {"images/p{n}.jpg": photo}
SIZE = dict(original_width=WIDTH, original_height=HEIGHT)


def cvat(shapes):
    image = f'<image name="p{{n}}.jpg" width="{WIDTH}" height="{HEIGHT}">{shapes}</image>'
    return {"annotations.xml": f"<annotations>{rows('', image)}</annotations>"}


def label_studio(*values, **fields):
    result = [dict(id="r", value=value, **SIZE, **fields) for value in values]
    annotations = [dict(result=[], was_cancelled=True), dict(result=result)]
    name = "/data/upload/1/0a1b2c3d-p{}.jpg".format
    return {"a.json": [dict(data=dict(image=name(n)), annotations=annotations) for n in range(6)]}


def via(shape, **attributes):
    regions = [dict(shape_attributes=shape, region_attributes=attributes)]
    return {"a.json": {f"p{n}.jpg9": dict(filename=f"p{n}.jpg", regions=regions) for n in range(6)}}


def labelme(*shapes):
    return {"images/p{n}.json": dict(shapes=shapes)}


def square(label, start, stop, kind="polygon", **fields):
    points = [[start, start], [stop, start], [stop, stop], [start, stop]]
    return dict(label=label, shape_type=kind, points=points[:: 1 + (kind != "polygon")], **fields)


def table(headings, row):
    return {"a.csv": rows(headings, row)}


def only_object(tmp_path, labels):
    dataset, problems = read(lay_out(tmp_path, IMAGES | labels))
    assert "error" not in problems and len(dataset.samples) == 6
    (instance,) = dataset.samples[0].instances
    return instance, problems


LYING = "<xmin>24</xmin><ymin>28</ymin><xmax>72</xmax><ymax>36</ymax>"
TURN = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
ROBNDBOX = "<robndbox><cx>48</cx><cy>32</cy><w>48</w><h>8</h><angle>1.570796</angle></robndbox>"


@pytest.mark.parametrize(
    "labels",
    [
        {"p{n}.xml": voc(TURN, LYING)},
        {"p{n}.xml": voc(ROBNDBOX, box="")},
        {"a.json": coco(bbox=[24, 28, 48, 8], attributes=dict(rotation=90))},
        cvat('<box label="a" xtl="24" ytl="28" xbr="72" ybr="36" rotation="90"/>'),
        cvat('<ellipse label="a" cx="48" cy="32" rx="24" ry="4" rotation="90"/>'),
        # Clockwise about its first corner, which is at 52, 8.
        label_studio(dict(x=5200 / 96, y=12.5, width=50, height=12.5, rotation=90)),
        label_studio(dict(x=50, y=50, radiusX=25, radiusY=6.25, rotation=90)),
        via(dict(name="ellipse", cx=48, cy=32, rx=24, ry=4, theta=math.pi / 2)),
        table("image,x1,y1,x2,y2,x3,y3,x4,y4", "p{n}.jpg,52,8,52,56,44,56,44,8"),
    ],
)
def test_a_lying_bar_is_turned_upright(tmp_path, labels):
    assert only_object(tmp_path, labels)[0].box == pytest.approx([44, 8, 8, 48], abs=0.01)


@pytest.mark.parametrize("kind", ["polygon", "rectangle"])
def test_labelmes_background_cuts_a_hole(tmp_path, kind):
    labels = labelme(square("a", 0, 40, kind), square("_background_", 10, 30, kind))
    washer = only_object(tmp_path, labels)[0]
    assert (washer.box, washer.area) == ([0, 0, 40, 40], 1200)


def test_cvats_brush_masks_groups_and_layers(tmp_path):
    brush = '<mask label="a" group_id="2" left="50" top="5" width="3" height="2" rle="1, 3, 2"/>'
    patch = '<polygon label="a" group_id="2" points="0,0;4,0;4,4;0,4"/>'
    expected = np.zeros((HEIGHT, WIDTH), bool)
    expected[5, 51:53] = expected[6, 50] = expected[:4, :4] = True
    assert np.array_equal(
        rle.decode(only_object(tmp_path, cvat(brush + patch))[0].outline), expected
    )

    above = '<polygon label="b" z_order="1" points="0,0;9,0;9,9;0,9"/>'
    classes, found = label_maps(lay_out(tmp_path, cvat(patch + above)))
    assert classes[found["p0"][1, 1]] == "b"


BOX = dict(x=12.5, y=12.5, width=25, height=25)
CORNERS = [dict(x=12.5, y=12.5), dict(x=37.5, y=12.5), dict(x=37.5, y=37.5)]
MINIMAL = [BOX | SIZE | dict(rectanglelabels=["cat"])]
CAT = '<box label="cat" xtl="12" ytl="8" xbr="36" ybr="24">{}</box>'
RECT = dict(name="rect", x=12, y=8, width=24, height=16)
VIA_ROW = 'p{n}.jpg,"{{""name"":""rect"",""x"":12,""y"":8,""width"":24,""height"":16}}",'


@pytest.mark.parametrize(
    "labels",
    [
        label_studio(BOX, dict(labels=["cat"])),
        {"a.json": [dict(image=f"/data/local-files/?d=x%5Cp{n}.jpg", b=MINIMAL) for n in range(6)]},
        label_studio(BOX, dict(choices=["cat"])),
        {
            "a.json": [
                dict(id=n % 6, image=f"p{n % 6}.jpg", b=[MINIMAL[0] | dict(x=12.5 * (n > 5))])
                for n in range(12)
            ]
        },
        {
            "tasks/{n}.json": lambda n: dict(
                result=[dict(value=MINIMAL[0], **SIZE)],
                task=dict(id=n, data=dict(image=f"s3://b/p{n}.jpg")),
            )
        },
        {"a.xml": cvat(CAT.format(""))["annotations.xml"].replace(".jpg", "")},  # a video's frames
        label_studio(dict(vertices=CORNERS, closed=True, vectorlabels=["cat"])),
        via(RECT, animal=dict(cat=True)),
        via(RECT, label="cat", quality="good"),
        via(RECT, name="Tom", type="cat") | {"classes.txt": "cat"},
        {"a.json": dict(_via_img_metadata=via(RECT, animal="cat")["a.json"])},
        table(
            "filename,region_shape_attributes,region_attributes", VIA_ROW + '"{{""is"":""cat""}}"'
        ),
        table("filename,width,height,class,xmin,ymin,xmax,ymax", "p{n}.jpg,96,64,cat,12,8,36,24"),
        table("Label;Image ID;x;y;Width;Height", "cat;p{n};12,0;8;24;16"),
        table("image,species,x0,y0,x1,y1", "p{n}.jpg,cat,12,8,36,24"),
        table("image,class,x1,y1,w,h", "p{n}.jpg,cat,12,8,24,16"),
        table("path,label,x_center,y_center,w,h", "images/p{n}.jpg,cat,.25,.25,.25,.25"),
        table("image_id,width,height,bbox,class", 'p{n},96,64,"[12.0, 8.0, 24.0, 16.0]",cat'),
        table("ImageID,LabelName,XMin,XMax,YMin,YMax", "p{n},cat,.125,.375,.125,.375"),
        table("", "p{n}.jpg,12,8,36,24,cat"),
        table("Boxes of May", "p{n}.jpg,cat,12,8,36,24,"),
        table("file;class;xmin;ymin;xmax;ymax\n;;px;px;px;px", "p{n}.jpg;cat;12,000;8;36;24"),
        table("file,class,xmin,ymin,xmax,ymax", "p{n}.jpg,1.0,12,8,36,24")
        | {"classes.txt": "a\ncat"},
    ],
)
def test_one_box_in_each_spelling(tmp_path, labels):
    instance = only_object(tmp_path, labels)[0]
    assert (instance.name, instance.box) == ("cat", [12, 8, 24, 16])


def test_a_table_with_splits_empty_images_and_a_sum(tmp_path):
    text = rows("id,split,image_id,class,xmin,ymin,xmax,ymax", "0,train,{n},total,1,1,9,9")
    text += "\n0,val,0,total,1,1,9,9\n0,val,1,none,NaN,NaN,NaN,NaN\n,,Total,,7,7,63,63"
    root = lay_out(tmp_path, {"train/{n}.jpg": photo, "val/{n}.jpg@0-1": photo, "all.csv": text})
    assert summary(result := check(root)) == (["total"], dict(train=6, val=2))
    assert [split.instances for split in result.splits.values()] == [6, 1]


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        ({"a.json": coco(keypoints=[1, 1, 2])}, "keypoints, which are not learned"),
        ({"a.json": coco(angle=30)}, "`angle`"),
        ({"a.json": coco(rbbox=[1, 1, 9, 9, 30])}, "`rbbox`"),
        ({"a.json": coco(bbox_mode=0)}, "`bbox_mode`"),
        (cvat(CAT.format('<attribute name="Angle">30</attribute>')), "the attribute `Angle`"),
        (label_studio(BOX), "Regions without a label"),
        (labelme(square("Background", 0, 40)), "cuts no hole"),
        (table("image,xmin,ymin,xmax,ymax,score", "p{n}.jpg,1,1,9,9,.3"), "a.csv: score"),
        (
            table("image,xmin,ymin,xmax,ymax,split", "p{n}.jpg,1,1,9,9,dev"),
            "`dev` is read as train",
        ),
        ({"p{n}.xml": voc("<rotation>30</rotation>")}, "<rotation>"),
        ({"labels/p{n}.txt": "0 .5 .5 .2 .2 45"}, "a sixth number"),
        (labelme(square("a", 0, 40, rotation=30)), "`rotation`"),
        (labelme(square("_background_", 10, 30), square("a", 0, 40)), "cut a hole in no outline"),
        (labelme(*(square("a", s, 40 - s, group_id=1) for s in (0, 9))), "polygon inside another"),
        (label_studio(BOX, image_rotation=90), "`image_rotation`"),
        (cvat('<polygon label="a" points="0,0;9,0;9,9"/><skeleton label="b"/>'), "<skeleton> b"),
        (cvat('<polygon label="a" points="0,0;9,0;9,9"/><tag label="b"/>'), "Tags of whole images"),
        (table("image,xmin,ymin,xmax,ymax,angle", "p{n}.jpg,1,1,9,9,30"), "a rotation"),
        (table("image,breed,xmin,ymin,xmax,ymax", "p{n}.jpg,pug,1,1,9,9"), "name it `class`"),
    ],
)
def test_what_is_not_applied_is_named(tmp_path, labels, said):
    assert said in only_object(tmp_path, labels)[1]


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (label_studio(dict(imageDataURL="", bitmasklabels=["a"])), "bitmasks"),
        (label_studio(BOX | dict(labels=["a"]), BOX | dict(labels=["b"])), "several labels: a, b"),
        (via(RECT, name="Tom", type="cat"), "attributes name, type"),
        (table("image,xmin,ymin,xmax,ymax", "p{n}.jpg,30,30,9,9"), "width and height?"),
        (table("image,x,y,w,h", "p{n}.jpg,80,50,24,20"), "may be a box's centre"),
        (table("image,x,y,w,h", "p{n}.jpg,.25,.25,.25,.25"), "may be a box's centre"),
        (
            table("image,class,x,y,w,h", "p{n}.jpg,2,1,1,9,9") | {"classes.txt": "a\nb"},
            "no class 2",
        ),
        (table("image,x,y,w,h", "q{n}.jpg,1,1,9,9"), "6 images that are missing, such as q0.jpg"),
    ],
)
def test_what_cannot_be_read_stops(tmp_path, labels, said):
    result = check(lay_out(tmp_path, IMAGES | labels))
    assert not result.ok and said in str(result)


def test_label_studios_shapes_with_one_id_and_renamed_uploads(tmp_path):
    labels = label_studio(BOX, BOX | dict(x=50))
    for n, task in enumerate(labels["a.json"]):
        task["data"]["image"] = f"/data/upload/1/0a1b2c3d-my_photo_{n}.jpg"
    dataset = read(lay_out(tmp_path, {"my photo ({n}).jpg": photo} | labels))[0]
    assert [[each.box[0] for each in sample.instances] for sample in dataset.samples] == [
        [12, 48]
    ] * 6


POSE = "0 .25 .25 .25 .25 "


@pytest.mark.parametrize(
    "points", [".2 .2 2 .3 .3 2", ".2 .2 1 0 0 0", ".2 .2 .9 .3 .3 .8 .2 .3 .9"]
)
def test_yolos_keypoints_are_no_polygon(tmp_path, points):
    instance, problems = only_object(tmp_path, {"labels/p{n}.txt": POSE + points})
    assert (instance.box, instance.outline) == ([12, 8, 24, 16], None) and "keypoints" in problems


def test_rows_that_fit_keypoints_and_polygons_stop(tmp_path):
    root = lay_out(tmp_path, IMAGES | {"labels/p{n}.txt": POSE + ".2 .2 .3 .2 .25 .3"})
    assert "kpt_shape: [3, 2]" in str(result := check(root))
    assert "objects with masks" in str(check(root, **offered(result)[0]))
    stated = {"data.yaml": "names: [a]\nkpt_shape: [3, 2]"}
    assert only_object(tmp_path, stated)[0].box == [12, 8, 24, 16]


def test_coco_entries_for_one_file_are_merged(tmp_path):
    content, second = coco(), coco(range(6, 12), bbox=[40, 5, 9, 9])
    content["images"] += [dict(id=n + 6, file_name=f"./p{n}.jpg") for n in range(6)]
    content["annotations"] += second["annotations"]
    dataset, problems = read(lay_out(tmp_path, IMAGES | {"a.json": content}))
    assert [len(sample.instances) for sample in dataset.samples] == [2] * 6 and "merged" in problems


def test_cvats_cityscapes_export_has_its_own_classes(tmp_path):
    files = {
        "imgsFine/leftImg8bit/default/p{n}_leftImg8bit.png": photo,
        "gtFine/default/p{n}_gtFine_labelIds.png": lambda n: binary(n, 7),
        "label_colors.txt": rows("", "{n} 0 9 c{n}", range(8)),
    }
    classes, found = label_maps(root := lay_out(tmp_path, files))
    assert classes[found["p0_leftImg8bit"][20, 30]] == "c7"
    assert "lacks the files *_instanceIds.png" in str(check(root, task="detection"))


def test_cityscapes(tmp_path):
    def instance_ids(n):
        ids = np.where(binary(n), 26001, 7).astype(np.uint16)  # a car on the road
        ids[50:, :10], ids[:5] = 24, 1  # a crowd of people, and the camera's own vehicle
        return ids

    def label_ids(n):
        return np.where(instance_ids(n) > 999, 26, instance_ids(n)).astype(np.uint8)

    frame = "{split}/town/town_00000{n}_000019"
    files = {
        f"leftImg8bit/{frame}_leftImg8bit.png": photo,
        f"gtFine/{frame}_gtFine_labelIds.png": label_ids,
        f"gtFine/{frame}_gtFine_instanceIds.png": instance_ids,
        f"gtFine/{frame}_gtFine_color.png": photo,
    }
    classes, found = label_maps(root := lay_out(tmp_path, files))
    labels = next(iter(found.values()))
    assert [labels[at] for at in [(45, 50), (20, 30), (60, 5), (0, 0)]] == [0, 13, 11, 255]
    assert (len(classes), classes[0], classes[11], classes[13]) == (19, "road", "person", "car")
    dataset = read(root, task="detection")[0]
    objects = [(each.name, each.box, each.crowd) for each in dataset.samples[0].instances]
    assert objects == [("person", [0, 50, 10, 14], True), ("car", [20, 10, 30, 30], False)]
    assert [len(samples) for samples in dataset.splits().values()] == [4, 2]

    converted = coco()
    for n, image in enumerate(converted["images"]):
        image["file_name"] = f"town/town_00000{n}_000019_leftImg8bit.png"
    lay_out(tmp_path, {"annotations/instances.json": converted})
    assert summary(check(root, task="detection"))[0] == ["a"]
