"""Many workers, large batches and dimension-reduced training."""
