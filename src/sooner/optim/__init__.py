"""Optimizers: their wrappers, their state and their learning rates."""
