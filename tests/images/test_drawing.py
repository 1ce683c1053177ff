"""Odd images and odd names. tests/test_results.py checks where things are drawn."""

import logging

import numpy as np
import pytest

from swin_dense.images.colours import palette, to_picture
from swin_dense.images.drawing import draw_caption, draw_instances, draw_label_map
from swin_dense.images.fonts import set_text


@pytest.mark.parametrize("shape", [(1, 5000, 3), (3, 2), (40, 50, 7)])
def test_any_shape_is_drawn_large_enough_for_text(shape):
    image, labels = np.zeros(shape, np.uint16), np.zeros(shape[:2], np.uint8)
    for picture in (
        draw_instances(image, [[0, 0, 1, 1], [np.nan, -5, 1e9, 1]], [0, 0], ["a"]),
        draw_label_map(image, labels, ["a"]),
        draw_caption(image, ["a"]),
    ):
        assert picture.mode == "RGB" and max(picture.size) >= 256 and np.array(picture).any()


def test_a_twelve_bit_image_fills_the_range_and_nan_is_black():
    ramp = np.tile(np.linspace(100, 4000, 256, dtype=np.float32), (4, 1))
    ramp[0, 200] = np.nan
    grey = np.array(to_picture(ramp))[..., 0].astype(int)
    assert np.abs(grey[1] - np.arange(256)).max() <= 1 and grey[0, 200] == 0


def test_every_class_has_a_colour_of_its_own():
    assert len(np.unique(palette(), axis=0)) == 256


def test_an_object_with_no_name_gets_no_tag():
    def drawn(name):
        image = np.zeros((300, 300, 3), np.uint8)
        return np.array(draw_instances(image, [[50, 50, 90, 90]], [0], [name], colours=[(9, 8, 7)]))

    assert drawn("cat")[:50].any() and not drawn("")[:50].any()
    assert drawn("")[70, 50].tolist() == [9, 8, 7]


def test_a_long_name_is_cut_to_fit():
    assert 60 < set_text("long " * 100, 12, 100).width <= 100


def test_a_character_that_no_font_has_is_written_as_its_code_point(monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.getLogger("swin_dense"), "warning", warnings.append)
    assert set_text("\U000e0fff", 12, 500).tobytes() == set_text("[U+E0FFF]", 12, 500).tobytes()
    assert "Install a font" in warnings[0]
