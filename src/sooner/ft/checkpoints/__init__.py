"""Writes and reads a job's checkpoints."""
