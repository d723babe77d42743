"""Finds how a `DataLoader` is quickest, while its batches and their order stay the same."""
