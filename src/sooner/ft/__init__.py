"""Fault tolerance: a worker that dies, freezes or is corrupted costs one step."""

from sooner.ft.job import Job
from sooner.ft.launcher import launch
from sooner.ft.step import Step

__all__ = ["Job", "Step", "launch"]
