"""Whole runs beside the expert: the speed of "safe", and the time to quality of "fast"."""
