"""Users' datasets, read into one description, checked, and written out for training. No torch.

`formats/` reads a folder into a `Dataset`, `inspection` checks and cleans it, `preparation`
writes the files that training and evaluation load, and `checking` describes it to the user.
"""

from .checking import CheckResult, check
from .checks.advice import small_objects_warning
from .label_maps import IGNORE, read_label_map
from .preparation import Prepared, PreparedSplit, prepare
from .problems import Problem

__all__ = [
    "IGNORE",
    "CheckResult",
    "Prepared",
    "PreparedSplit",
    "Problem",
    "check",
    "prepare",
    "read_label_map",
    "small_objects_warning",
]
