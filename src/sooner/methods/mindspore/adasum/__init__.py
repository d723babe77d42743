"""AdaSum, and the exchange between nodes that it needs."""
