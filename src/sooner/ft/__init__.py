"""Fault tolerance: a worker that dies, freezes or is corrupted costs one step."""

from sooner.ft.job import Job
from sooner.ft.launching.launcher import launch
from sooner.ft.loop.step import Step

__all__ = ["Job", "Step", "launch"]
