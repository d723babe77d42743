"""Gives each step its batches, so that any step can be made again."""
