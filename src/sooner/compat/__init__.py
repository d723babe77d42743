"""MindSpore's names, as thin adapters over the same methods.

They follow MindSpore's rules on parameter names and registration order, where `sooner.boost`
goes by what a model does.
"""

from sooner.compat.auto_boost import AutoBoost
from sooner.compat.freeze_cell import freeze_cell
from sooner.compat.freeze_opt import FreezeOpt
from sooner.compat.gradient_freeze import GradientFreeze
from sooner.compat.lars import LARS
from sooner.compat.less_bn import LessBN
from sooner.compat.tft import OptTFTWrapper

__all__ = [
    "LARS",
    "AutoBoost",
    "FreezeOpt",
    "GradientFreeze",
    "LessBN",
    "OptTFTWrapper",
    "freeze_cell",
]
