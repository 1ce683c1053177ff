"""Classes are matched by name: between datasets that are merged, and to a checkpoint's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .description import DETECTION, Dataset, count_classes
from .names import class_name, loose
from .problems import ERROR, WARNING, Problems, listing


def merge_datasets(datasets: Sequence[Dataset], problems: Problems) -> Dataset:
    """One dataset with the first one's classes, and then those that the others add."""
    if len(datasets) == 1:
        return datasets[0]
    classes: list[str] = []
    for dataset in datasets:
        matched = _matches(dataset.classes, classes)
        _rename(dataset, {name: matched[name] or name for name in dataset.classes})
        dataset.classes = [matched[name] or name for name in dataset.classes]
        dataset.stuff_classes = [matched[name] or name for name in dataset.stuff_classes]
        classes = list(dict.fromkeys(classes + dataset.classes))
    stuff = [name for name in classes if any(name in each.stuff_classes for each in datasets)]
    classes = [name for name in classes if name not in stuff] + stuff
    for dataset in datasets:
        if mixed := sorted({*stuff} & {*dataset.classes} - {*dataset.stuff_classes}):
            summary = (
                f"Things in {dataset.root} that are stuff in another dataset: {listing(mixed)}"
            )
            problems.say(ERROR, summary, "Make each class one or the other, or rename it.")
        lacking = [name for name in classes if name not in dataset.classes]
        if lacking and dataset.task == DETECTION:
            problems.say(
                WARNING,
                f"{dataset.root} has no class {listing(lacking)}",
                "If its images show such objects, label them: they are learned as background.",
            )
    tops = tuple(top for dataset in datasets for top in dataset.location.tops)
    return replace(
        datasets[0],
        format=" + ".join(dict.fromkeys(dataset.format for dataset in datasets)),
        samples=[sample for dataset in datasets for sample in dataset.samples],
        classes=classes,
        stuff_classes=stuff,
        category_ids={},
        location=replace(datasets[0].location, tops=tops),
    )


def match_classes(dataset: Dataset, classes: Sequence[str], problems: Problems) -> None:
    """Rename the labels to a checkpoint's `classes`. Those that it lacks are not scored."""
    matched = _matches(dataset.classes, classes)
    used = count_classes(dataset.samples)
    unknown = [name for name in dataset.classes if used[name] and not matched[name]]
    if unknown and len(unknown) == len(used):
        problems.say(
            ERROR,
            f"None of the dataset's classes ({listing(unknown)}) is one of the checkpoint's "
            f"({listing(classes)})",
            "Classes are matched by name. Test on the data it was trained for, or rename them.",
        )
    elif unknown:
        problems.say(
            WARNING, f"Classes that the checkpoint lacks, which are not scored: {listing(unknown)}"
        )
    _rename(dataset, matched)
    dataset.classes = list(classes)


def _matches(names: Sequence[str], classes: Sequence[str]) -> dict[str, str | None]:
    """For each name, the class of that name, or the only one that is spelled nearly so."""
    exact = {class_name(name): name for name in classes}
    spellings = Counter(map(loose, classes))
    similar = {loose(name): name for name in classes if spellings[loose(name)] == 1}
    return {name: exact.get(name) or similar.get(loose(name)) for name in names}


def _rename(dataset: Dataset, matched: Mapping[str, str | None]) -> None:
    dataset.samples = [s for s in dataset.samples if not s.label or matched[s.label]]
    for sample in dataset.samples:
        sample.label = sample.label and matched[sample.label]
        if mask := sample.mask:
            mask.names = {value: name and matched[name] for value, name in mask.names.items()}
        sample.ignored += [each for each in sample.instances if not matched[each.name]]
        sample.instances = [each for each in sample.instances if matched[each.name]]
        for instance in sample.instances:
            instance.name = matched[instance.name] or instance.name
    dataset.category_ids = {
        split: {matched.get(name) or name: number for name, number in ids.items()}
        for split, ids in dataset.category_ids.items()
    }
