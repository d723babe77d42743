"""Tensors that compute only the rows that are read.

A row is one position of one example. Below autograd, an operator that works row by row is only
recorded. One that needs values, such as a loss, asks for the rows that it reads, and that demand
is passed back through the record. Nothing is guessed: a row that nobody asked for is computed
when somebody does.
"""

# Each of these enters its rules in the tables of `tensor`.
from sooner.transforms.deferred import (  # noqa: F401
    attention,
    elementwise,
    functions,
    indexing,
    linear,
    memory,
    products,
    reductions,
    written_attention,
)
from sooner.transforms.deferred.boundary import complete, defer, hand_over, unpacked
from sooner.transforms.deferred.ledger import Ledger
from sooner.transforms.deferred.tensor import Deferred

__all__ = ["Deferred", "Ledger", "complete", "defer", "hand_over", "unpacked"]
