"""Gives a comparison different seeds of a script that has no argument for one."""

import functools
import random

import numpy as np
import torch


def shift_seeds(shift: int) -> None:
    """With a seed that is fixed in the script, one lucky run would count as three."""
    manual_seed = torch.manual_seed

    @functools.wraps(manual_seed)
    def shifted(seed: int) -> torch.Generator:
        return manual_seed(int(seed) + shift)

    vars(torch)["manual_seed"] = shifted
    random.seed(shift)
    np.random.seed(shift)
    manual_seed(shift)
