"""The fields of a run's options as flags, and back as keywords."""

import argparse
import ast
import contextlib
from dataclasses import MISSING, fields
from functools import partial
from itertools import chain
from typing import Any

from ..options import COUNT, OVERRIDES, SWITCH, Kind, Options, RunOptions


def _parsed(kind: Kind, text: str) -> Any:
    with contextlib.suppress(ValueError):
        if text and kind.accepts(value := kind.convert(text)):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not {kind.wanted}")


positive_int = partial(_parsed, COUNT)


class _Extend(argparse.Action):
    """Joins the lists that a flag's words were converted to."""

    def __call__(self, parser: Any, namespace: Any, lists: Any, flag: Any = None) -> None:
        earlier = getattr(namespace, self.dest) or []
        setattr(namespace, self.dest, [*earlier, *chain.from_iterable(lists)])


def add_flags(parser: argparse.ArgumentParser, options: type[Options]) -> None:
    shared = len(fields(RunOptions)) if issubclass(options, RunOptions) else 0
    for field in (*fields(options)[shared:], *fields(options)[:shared]):
        kind, bare = field.metadata["kind"], field.metadata["bare"]
        positional = field.metadata.get("positional")
        how: dict[str, Any] = dict(type=partial(_parsed, kind), choices=kind.choices)
        how["metavar"] = field.metadata["metavar"] or None
        if kind is SWITCH:
            how = dict(action="store_true")
        elif kind is OVERRIDES:
            how.update(type=_key_and_value, nargs="+", action="extend", default=[])
        elif kind.many:
            how.update(action=_Extend, nargs=1 if kind.one_per_flag else "+")
        elif bare or (positional and field.default is not MISSING):
            how.update(nargs="?", const=bare)
        if not positional and field.default is field.default_factory is MISSING:
            how.update(required=True)
        name = field.name if positional else f"--{field.name.replace('_', '-')}"
        parser.add_argument(name, help=field.metadata["help"], **how)
    if shared:  # torch.distributed.launch passes it, beside the variable that we read
        parser.add_argument("--local-rank", type=int, metavar="N", help="set by the launcher")


def keywords_of(args: argparse.Namespace, options: type[Options]) -> dict[str, Any]:
    keywords = {field.name: getattr(args, field.name) for field in fields(options)}
    if "cfg_options" in keywords:
        keywords["cfg_options"] = {key: _value(text) for key, text in args.cfg_options}
    return keywords


def _key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _value(text: str) -> Any:
    """As OpenMMLab reads it, but spaces inside text are kept, and a dict can be given."""
    from mmengine.config import DictAction

    if "{" in text or ("," in text and text[0] in "[(" and ("'" in text or '"' in text)):
        with contextlib.suppress(SyntaxError, ValueError):
            return ast.literal_eval(text)
    if " " in text.strip() and "," not in text:
        return text.strip("'\"")
    parsed = argparse.Namespace()
    DictAction([], "values")(argparse.ArgumentParser(), parsed, [f"key={text}"])
    return parsed.values["key"]
