"""What a model does: which parameters run in which order, and its convolutional structure."""
