"""The names that releases have made public. `surface.json` may only grow."""

import inspect
import json
import re
from pathlib import Path

import mmengine.registry
import pytest

import swin_dense
import swin_dense.openmmlab
from swin_dense import errors
from swin_dense.cli import main
from swin_dense.shipped import find_config

SURFACE = json.loads(Path(__file__).with_name("surface.json").read_text())


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    offered = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert offered >= set(SURFACE["commands"][command].split())


@pytest.mark.parametrize("name", SURFACE["signatures"])
def test_callables_keep_their_arguments_and_defaults(name):
    released = SURFACE["signatures"][name]
    positional, keywords = released[: released.index("*")], released[released.index("*") + 1 :]
    now = [
        argument.name + ("" if argument.default is argument.empty else f"={argument.default!r}")
        for argument in inspect.signature(getattr(swin_dense, name)).parameters.values()
    ]
    assert now[: len(positional)] == positional
    assert set(now) >= set(keywords)


@pytest.mark.parametrize("name", SURFACE["results"])
def test_results_keep_their_fields_and_methods(name):
    kind = getattr(swin_dense, name)
    assert {*dir(kind), *kind.__dataclass_fields__} >= set(SURFACE["results"][name].split())


@pytest.mark.parametrize("registry", SURFACE["types"])
def test_importing_openmmlab_registers_the_same_types(registry):
    registered = getattr(mmengine.registry, registry).module_dict
    assert registered.keys() >= set(SURFACE["types"][registry].split())


def test_errors_and_configs_keep_their_names():
    for name in SURFACE["errors"].split():
        assert issubclass(getattr(errors, name), swin_dense.UserError)
    for name in SURFACE["configs"].split():
        assert find_config(name).stem == name
