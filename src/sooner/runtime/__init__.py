"""Attaches to a model and its optimizers, and fires events. It knows no method."""
