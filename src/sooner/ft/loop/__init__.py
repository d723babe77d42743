"""Commits steps, and recovers between them."""
