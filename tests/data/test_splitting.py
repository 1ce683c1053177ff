"""The validation split that is cut where a dataset states none."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_dense.data.description import Dataset, Instance, Sample
from swin_dense.data.problems import Problems
from swin_dense.data.splitting import find_leaks, make_val


def dataset_of(classes_by_image):
    samples = [
        Sample(Path(f"{name}.png"), Path(), instances=[Instance(each) for each in classes])
        for name, classes in classes_by_image.items()
    ]
    return Dataset(Path(), "any", "detection", samples)


def sides(classes_by_image, **choices):
    make_val(dataset := dataset_of(classes_by_image), Problems(Path()), **choices)
    return [{sample.image.stem for sample in side} for side in dataset.splits().values()]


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

    subsets = ({n for n in range(9) if bits >> n & 1} for bits in range(2 ** len(images)))
    _, val = sides({str(n): names for n, names in enumerate(images)})
    assert is_fair(set(map(int, val))) == any(map(is_fair, subsets))


@pytest.mark.parametrize(
    "name",
    [
        lambda row, column: f"_{column * 48}_{row * 48}_{column * 48 + 96}_{row * 48 + 64}",
        lambda row, column: f"__1024__{column * 824}___{row * 824}",
        lambda row, column: f"_{row}_{column}",
        lambda row, column: f"-{512 * (row + 2 * column + 1)}-{512 * (3 * row + column + 1)}",
        lambda row, column: f"_x{column * 256}_y{row * 256}",
        lambda row, column: f"_tile{row * 3 + column}",
        lambda row, column: f"_jpg.rf.{row}f{column}",
    ],
)
def test_pieces_of_a_photo_stay_together(name):
    images = {f"field{n}{name(k // 3, k % 3)}": "a" for n in range(5) for k in range(6)}
    train, val = ({stem[:6] for stem in side} for side in sides(images))
    assert val and train.isdisjoint(val)


def test_numbered_images_with_one_ending_are_no_slices():
    _, val = sides({f"{organ}_{n:03}_0000": "a" for organ in ("liver", "lung") for n in range(20)})
    assert {stem.split("_")[0] for stem in val} == {"liver", "lung"}


def test_a_photo_is_parted_only_where_no_class_is_in_two():
    _, val = sides({f"{name}_patch{n}": name for name in "ab" for n in range(10)})
    assert {stem[0] for stem in val} == {"a", "b"} and len(val) < 7


def test_a_stated_split_that_parts_a_photo_is_named():
    dataset = dataset_of({f"field{n}_tile{k}": "a" for n in range(3) for k in range(2)})
    dataset.samples[0].split = "val"
    find_leaks(dataset, problems := Problems(Path()))
    (problem,) = problems.report(["train", "val"], others=False)
    assert problem.examples == ["field0_tile0.png"]


def test_a_run_of_the_first_release_keeps_its_split():
    images = {f"p{n}": "ab" if n in (1, 2) else "a" for n in range(20)}
    released = {"p9", "p11", "p17", "p0", "p7"}
    assert sides(images, legacy=True)[1] == released
    assert sides(images)[1] - released in ({"p1"}, {"p2"})
