import numpy as np
import pytest

from swin_dense.images import rle
from swin_dense.tiles import Tiling, cells_of, epoch_of, part_in_tile, tile_around

TILING = Tiling.of(64)
SIZE, WINDOW = (300, 400), (slice(100, 164), slice(200, 264))


@pytest.mark.parametrize("size", [(64, 64), (65, 20), (1, 500), (203, 331)])
def test_an_epoch_shows_every_pixel_in_tiles_of_full_size(size):
    random = np.random.default_rng(0)
    for place in ((0, 0), (0.999, 0.999), None, None):
        seen = np.zeros(size, int)
        for cell in cells_of(size, TILING):
            window = tile_around(cell, size, 64, place or random.random(2))
            assert seen[window].shape == tuple(min(64, side) for side in size)
            seen[window] += 1
        assert seen.min() >= 1 and seen.mean() < 2.5


def test_a_tile_moves_from_epoch_to_epoch():
    cell = cells_of(SIZE, TILING)[20]
    starts = {tile_around(cell, SIZE, 64, (p, p))[1].start for p in np.linspace(0, 0.99, 50)}
    assert len(starts) > TILING.overlap


def test_empty_cells_are_a_third_of_an_epoch_at_most_and_all_get_their_turn():
    samples = epoch_of("abcd", range(100))
    assert samples[:4] == [["a"], ["b"], ["c"], ["d"]] and len(samples) == 6
    assert sorted([*samples[4], *samples[5]]) == [*range(100)]
    assert epoch_of("abcd", [0]) == [["a"], ["b"], ["c"], ["d"], [0]]
    assert epoch_of("", [0, 1]) == [[0], [1]]


@pytest.mark.parametrize(
    "box, part, ignored",
    [
        ([210.5, 110, 230, 130], [10.5, 10, 30, 30], 0),
        ([190, 110, 210, 130], [0, 10, 10, 30], 0),
        ([182, 110, 202, 130], [0, 10, 2, 30], 1),  # a sliver
        ([250, 158, 290, 190], [50, 58, 64, 64], 1),  # a corner
        ([0, 0, 400, 130], [0, 0, 64, 30], 0),  # little of it, but much of the tile
    ],
)
def test_a_cut_box_is_a_target_unless_it_is_a_sliver(box, part, ignored):
    found = part_in_tile(dict(bbox=box, bbox_label=3, ignore_flag=0), WINDOW, SIZE, TILING)
    assert found == dict(bbox=part, bbox_label=3, ignore_flag=ignored)


def test_a_cut_objects_box_fits_what_is_left_of_its_mask():
    def part(*corners):
        points = np.reshape(corners, (-1, 2))
        whole = dict(bbox=[*points.min(0), *points.max(0)], mask=[corners], ignore_flag=0)
        return part_in_tile(whole, WINDOW, SIZE, TILING)

    ell = part(180, 110, 230, 110, 230, 120, 190, 120, 190, 160, 180, 160)
    assert (ell["bbox"], ell["ignore_flag"]) == ([0, 10, 30, 20], 0)
    assert rle.decode(ell["mask"])[10:20, :30].all() and rle.area(ell["mask"]) == 300
    assert part(170, 70, 210, 70, 170, 110) is None  # only its box reaches the tile
