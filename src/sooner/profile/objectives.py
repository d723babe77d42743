"""What a loop minimizes, read from the autograd graph of its loss."""

import enum
import re
from typing import Any

from sooner.profile.trace import Trace

_CROSS_ENTROPIES = {"NllLoss", "NllLoss2D", "LogSoftmax"}
_BINARY = {"BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "Softplus", "LogSigmoid"}
_REDUCTIONS = {"Sum", "Mean"}
# What stands between a loss function and `backward`: scaling, masking, summing and reshaping.
_LINEAR = {"Add", "Sub", "Mul", "Div", "Neg", "MaskedFill", "Index", "Gather", "Stack", "Cat"}
_LINEAR |= {"View", "UnsafeView", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Alias", *_REDUCTIONS}
# A compiled graph is one node, so the trace must tell what is in it.
_TRACED = {"cross_entropy": "NllLoss", "nll_loss": "NllLoss", "mse_loss": "MseLoss"}


class Objective(enum.Enum):
    CROSS_ENTROPY = enum.auto()
    # With a factor for each sample: a mask or soft labels, but perhaps a policy's advantages.
    WEIGHTED_CROSS_ENTROPY = enum.auto()
    # Beside other terms, such as Dice's loss, a box's distance or a penalty.
    SUM_WITH_CROSS_ENTROPY = enum.auto()
    SQUARED_ERROR = enum.auto()
    # Of squares that are written by hand, as a physics-informed network's residuals are.
    SUM_OF_POWERS = enum.auto()
    OTHER = enum.auto()


def objective_of(loss_node: Any, trace: Trace) -> Objective:
    """`loss_node` is the loss's `grad_fn`."""
    terms, is_weighted = _terms(loss_node, trace)
    if terms and terms <= _CROSS_ENTROPIES:
        return Objective.WEIGHTED_CROSS_ENTROPY if is_weighted else Objective.CROSS_ENTROPY
    # With a binary one beside it, the model may well be a discriminator.
    if "NllLoss" in {term.removesuffix("2D") for term in terms} and terms.isdisjoint(_BINARY):
        return Objective.SUM_WITH_CROSS_ENTROPY
    if terms and terms <= {"MseLoss", "Pow"}:
        return Objective.SUM_OF_POWERS if "Pow" in terms else Objective.SQUARED_ERROR
    return Objective.OTHER


def is_smoothed(loss_node: Any, trace: Trace) -> bool:
    """Label smoothing adds the mean of all log-probabilities to the labels' own term."""
    return {"NllLoss", "LogSoftmax"} <= _terms(loss_node, trace)[0]


def _terms(loss_node: Any, trace: Trace) -> tuple[set[str], bool]:
    """The operators that the loss is a sum of, and whether samples have factors of their own."""
    terms: set[str] = set()
    is_weighted, pending, seen = False, [(loss_node, False)], set()
    while pending:
        node, is_per_sample = entry = pending.pop()
        if node is None or entry in seen:
            continue
        seen.add(entry)
        name = re.sub(r"Backward\d*$", "", node.name())
        # Wrappers such as DDP's pass a model's own loss through a function written in Python.
        is_custom = hasattr(node, "apply")
        if name == "CompiledFunction":
            losses = [op.name for op in trace.ops if op.name.endswith(("loss", "cross_entropy"))]
            terms.update(_TRACED.get(loss, loss) for loss in losses or [name])
        elif "CrossEntropy" in name and is_custom:
            terms.add("NllLoss")
        elif name in _LINEAR or is_custom:
            is_weighted |= is_per_sample and name == "Mul"
            below = is_per_sample or name in _REDUCTIONS
            pending += [(source, below) for source, _ in node.next_functions]
        else:
            terms.add(name)
    return terms, is_weighted
