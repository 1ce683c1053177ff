"""GeoTIFFs in, and GeoTIFF and GeoJSON out, checked by rasterio on a rotated transform."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio import Affine, features, warp

from swin_dense import Predictor
from swin_dense.images import rasters
from swin_dense.tasks.segmentation import maps, stitching
from tests.inference.perfect import CLASSES, scene

CRS = rasterio.CRS.from_epsg(32633)
TURNED = Affine.translation(512_000, 5_400_000) * Affine.rotation(27) * Affine.scale(0.5, -0.5)
LABELS = scene()[..., 1] // 100


def write_map(pixels, name="map.tif", mask=None, **profile):
    profile = dict(crs=CRS, transform=TURNED, dtype=pixels.dtype) | profile
    height, width, channels = pixels.shape
    with rasterio.open(name, "w", "GTiff", width, height, channels, **profile) as file:
        file.write(pixels.transpose(2, 0, 1))
        if mask is not None:
            file.write_mask(mask)


def polygons(crs=CRS, transform=TURNED):
    """Each feature's properties, and the pixels that it covers."""
    content = json.loads(Path("out/labels/map.geojson").read_bytes())
    assert content.keys() == {"type", "features"} and content["type"] == "FeatureCollection"
    for feature in content["features"]:
        shape = shapely.geometry.shape(feature["geometry"])
        assert feature["type"] == "Feature" and shape.is_valid
        for part in shapely.get_parts(shape):
            assert part.exterior.is_ccw and not any(hole.is_ccw for hole in part.interiors)
            assert -180 <= part.bounds[0] < part.bounds[2] <= min(180, part.bounds[0] + 1)
        placed = warp.transform_geom("EPSG:4326", crs, feature["geometry"])
        yield feature["properties"], features.rasterize([placed], (120, 160), transform=transform)


@pytest.mark.parametrize("flags", [[], ["--tile", 64, "--batch-size", 3]])
def test_a_label_map_and_its_regions_lie_where_the_input_does(predict, perfect, monkeypatch, flags):
    monkeypatch.setattr(maps, "BLOCK", 48)
    perfect.task, perfect.class_names = "segmentation", ("background", *CLASSES[1:])
    write_map(scene())
    predict("map.tif", "--save-labels", "geojson", *flags)
    (entry,) = json.loads(Path("out/predictions.json").read_bytes())["images"]
    with rasterio.open(f"out/{entry['label_map']}") as file:
        assert (file.crs, file.transform, file.nodata) == (CRS, TURNED, 255)
        assert np.array_equal(file.read(1), LABELS)
    assert np.array_equal(Image.open("out/labels/map.png"), LABELS)
    regions = list(polygons())
    assert sorted(found["class"] for found, _ in regions) == sorted(CLASSES[1:] * 2)
    assert np.array_equal(sum(found["label"] * pixels for found, pixels in regions), LABELS)
    softmax = np.exp(2) / (np.exp(2) + 2)
    assert [found["score"] for found, _ in regions] == pytest.approx([softmax] * 4, abs=0.005)


@pytest.mark.parametrize(
    ("epsg", "transform"),
    [
        (32633, TURNED),
        (4326, Affine(1e-5, 0, -70, 0, 1e-5, -33)),  # south up
        (32660, Affine(1, 0, 833_938, 0, -1, 100)),  # the ring lies on the antimeridian
    ],
)
def test_objects_lie_where_the_input_does(predict, epsg, transform):
    crs = rasterio.CRS.from_epsg(epsg)
    write_map(scene(), crs=crs, transform=transform)
    predict("map.tif", "--save-labels", "geojson", "--tile", 64)
    expected = Predictor("perfect")(scene())[:3]
    for one, (found, pixels) in zip(expected, polygons(crs, transform), strict=True):
        assert [found["class"]] == one.names and np.array_equal(pixels, one.mask(0))
        assert found["score"] == pytest.approx(one.scores[0], abs=1e-4)


@pytest.mark.parametrize("tile", [None, 48])
@pytest.mark.parametrize("marked_by", ["value", "mask", "alpha", "nan"])
def test_pixels_without_data_get_no_prediction(predict, perfect, marked_by, tile):
    missing = np.zeros((120, 160), bool)
    missing[:, 95:] = missing[:20] = True  # most of two objects, and the top of the ring
    if marked_by == "value":
        write_map(np.where(missing[..., None], 77, scene()), nodata=77)
    elif marked_by == "mask":
        write_map(scene(), mask=~missing)
    elif marked_by == "alpha":
        write_map(np.dstack([scene(), np.uint8(255) * ~missing]), photometric="rgb", alpha="yes")
    else:
        write_map(np.where(missing[..., None], np.nan, scene()).astype(np.float32))
        perfect.pixel_type = "float32"
    found = Predictor("perfect", tile=tile, score_thr=0.05)("map.tif")
    # This model also takes the colour that fills the gaps for an object.
    for one, red in zip(found, (240, 200, 150, 50), strict=True):
        assert np.array_equal(one.mask(0), (scene()[..., 0] == red) & ~missing)

    perfect.task, perfect.batches = "segmentation", []
    regions = Predictor("perfect", tile=tile)("map.tif")
    assert np.array_equal(regions.label_map, np.where(missing, 255, LABELS))
    assert sum(regions.areas.values()) == (~missing).sum()
    assert len(perfect.batches) == (12 if tile else 1)  # of 15 tiles, three hold no data


def test_a_raster_past_the_limit_is_read_and_written_by_windows(predict, perfect, monkeypatch):
    for module in ("images.rasters", "results", "inference.output_folder", "tasks.segmentation"):
        monkeypatch.setattr(f"swin_dense.{module}.MAX_PIXELS", 64 * 160)
    monkeypatch.setattr(stitching, "IN_MEMORY_PIXELS", 0)
    monkeypatch.setattr(rasters, "_OVERVIEW_ROWS", 16)
    monkeypatch.setattr("swin_dense.results._OVERVIEW_SIDE", 80)
    write_map(scene())
    assert "--tile" in predict("map.tif", ok=False)
    picture = np.array(Predictor("perfect", tile=64)("map.tif").draw())
    assert picture.shape == (240, 320, 3) and picture[223, 185].any() and not picture[230:].any()
    perfect.task = "segmentation"
    predict("map.tif", "--tile", 64)
    with rasterio.open("out/labels/map.tif") as file:
        assert np.array_equal(file.read(1), LABELS)
    assert not Path("out/labels/map.png").exists()


@pytest.mark.parametrize(
    ("epsg", "longitude", "latitude", "pixel"),
    [
        (3338, 180, 52, 30),
        (3857, 180, -17, 30),
        (3413, 180, 71, 30),
        (4326, 180, -17, 1e-4),
        (4326, 200, -17, 1e-4),  # longitudes from 0 to 360
        (3413, 0, 90, 30),  # the ring goes round the pole
        (3031, 0, -90, 30),
    ],
)
def test_geojson_stays_between_the_antimeridians(predict, epsg, longitude, latitude, pixel):
    crs = rasterio.CRS.from_epsg(epsg)
    (x,), (y,) = warp.transform("EPSG:4326", crs, [longitude], [latitude])
    transform = Affine(pixel, 0, x - 40.3 * pixel, 0, -pixel, y + 35.1 * pixel)  # the ring's centre
    write_map(scene(), crs=crs, transform=transform)
    predict("map.tif", "--save-labels", "geojson")
    ys, xs = np.mgrid[:120, :160].reshape(2, -1) + 0.5
    longitudes, latitudes = map(np.array, warp.transform(crs, "EPSG:4326", *transform @ (xs, ys)))
    found = json.loads(Path("out/labels/map.geojson").read_bytes())["features"]
    for one, feature in zip(Predictor("perfect")(scene()), found, strict=True):
        shape = shapely.geometry.shape(feature["geometry"])
        assert shape.is_valid and -180 <= shape.bounds[0] < shape.bounds[2] <= 180
        assert all(part.exterior.is_ccw for part in shapely.get_parts(shape))
        inside = shapely.contains_xy(shape, (longitudes + 180) % 360 - 180, latitudes)
        assert np.array_equal(inside.reshape(120, 160), one.mask(0))


@pytest.mark.parametrize("crs", ["IAU_2015:49910", 'LOCAL_CS["site",UNIT["metre",1]]', "EPSG:4326"])
def test_geojson_is_refused_for_a_place_that_is_not_on_earth(predict, crs):
    write_map(scene(), crs=crs)  # Mars, a building site, and metres that are called degrees
    assert "no longitudes" in predict("map.tif", "--save-labels", "geojson", ok=False)


def test_geojson_is_refused_for_an_image_with_no_place(predict):
    write_map(scene(), crs=None)
    Image.fromarray(scene()).save("photo.png")
    for name in ("map.tif", "photo.png"):
        assert "no longitudes" in predict(name, "--save-labels", "geojson", ok=False)
    assert not Path("out").exists()
