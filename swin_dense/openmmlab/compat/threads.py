"""mmengine's named singletons (logger, message hub, visualizer, scope), for one thread alone."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.registry import DefaultScope
from mmengine.utils.manager import ManagerMeta, ManagerMixin

from . import repair


class _ThreadState(threading.local):
    # For each open `own_singletons`, its base class and its instances by class and name.
    levels: tuple[tuple[type, dict[type, OrderedDict]], ...] = ()


_thread = _ThreadState()
_shared: dict[type, OrderedDict] = {}


@contextmanager
def own_singletons(base: type = ManagerMixin) -> Iterator[None]:
    """Within it, this thread starts with no instance of `base`, and shares none that it makes."""
    outer = _thread.levels
    _thread.levels = ((base, {}), *outer)
    try:
        yield
    finally:
        _thread.levels = outer


def _tables_for(kind: type) -> dict[type, OrderedDict]:
    return next((tables for base, tables in _thread.levels if issubclass(kind, base)), _shared)


@repair
def let_threads_have_their_own_singletons() -> None:
    """Without this, building a model in one thread changes the scope and the logger of a run in
    another, and either then looks its types up in the wrong project.
    """

    def get_table(kind: type) -> OrderedDict:
        tables = _tables_for(kind)
        # A class that was defined before this repair has its shared table as an attribute.
        earlier = vars(kind).get("_instance_dict") if tables is _shared else None
        return tables.setdefault(kind, OrderedDict() if earlier is None else earlier)

    def set_table(kind: type, table: OrderedDict) -> None:
        _tables_for(kind)[kind] = table

    @contextmanager
    def overwrite_default_scope(cls: Any, scope_name: str | None) -> Iterator[None]:
        if scope_name is None:
            yield
            return
        with own_singletons(DefaultScope):
            cls.get_instance(scope_name, scope_name=scope_name)
            yield

    ManagerMeta._instance_dict = property(get_table, set_table)
    DefaultScope.overwrite_default_scope = classmethod(overwrite_default_scope)
