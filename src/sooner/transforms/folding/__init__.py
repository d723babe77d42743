"""Runs a model's own blocks on fewer rows: without padding, and with shared prefixes once."""

from sooner.transforms.folding.blocks import (
    attention_blocks,
    feeds_custom_code,
    wide_heads,
    work_in,
)
from sooner.transforms.folding.folder import Folder
from sooner.transforms.folding.passes import Habits

__all__ = ["Folder", "Habits", "attention_blocks", "feeds_custom_code", "wide_heads", "work_in"]
