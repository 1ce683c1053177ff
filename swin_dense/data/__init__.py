"""Users' datasets, read into one description, checked, and written out for training. No torch.

`reading` turns a folder into a `Dataset`. `inspection` cleans, merges, splits and validates it.
`preparation` measures it and writes the files that training loads; `checking` describes it.
"""

from .checking import CheckResult, check
from .label_maps import IGNORE, read_label_map
from .preparation import Prepared, PreparedSplit, prepare
from .problems import Problem
from .split_record import Split
from .statistics import Statistics

__all__ = [
    "IGNORE",
    "CheckResult",
    "Prepared",
    "PreparedSplit",
    "Problem",
    "Split",
    "Statistics",
    "check",
    "prepare",
    "read_label_map",
]
