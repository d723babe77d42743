"""Collectives, and the averaging of gradients over ranks."""
