"""Checks and times alternatives on the loop's own steps."""
