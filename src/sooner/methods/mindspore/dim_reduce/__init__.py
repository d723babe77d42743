"""Dimension-reduced training, and the snapshots that its basis comes from."""
