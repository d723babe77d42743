"""What a loop may do with an output of a model."""

import copy
import io
import pickle

import numpy as np
import torch
import torch.nn.functional as F
from padded import Cube
from torch import nn


class Reversal(torch.autograd.Function):
    """It returns its input, as FSDP2's functions do, and yet changes the gradient."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def as_a_leaf(y):
    first, second = y.detach().requires_grad_(), y.detach()
    second.requires_grad = True
    (first * second).sum().backward()
    return first.grad, second.grad, (nn.Parameter(y.detach()) * 1).detach()


def write_to_a_part(y):
    y = y * 1
    part, other = y[:, 1:], y.double() + 0
    part.mul_(2)
    return y, other


def through_a_file(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def write_through_numpy(y):
    y.detach().numpy()[0] = 7
    return y + 1


def in_inference_mode(y):
    with torch.inference_mode():
        return y[:, 1:].argmax(-1).sum(), y.detach().mT.cumsum(0)


def reshape_in_place(y):
    return y.detach().clone().transpose_(0, 1).unsqueeze_(0) + 1


def into_a_plain_tensor(y):
    total = torch.zeros(y.shape, dtype=y.dtype)
    total[1:] += y[1:]
    return total, torch.add(y.detach(), 1, out=torch.empty(0, dtype=y.dtype))


def set_data(y):
    y = y.detach()
    y.data = y * 2
    y.data.add_(1)
    first = y + 0
    y.data = torch.ones(3)
    return first, y + 0


def as_data_of_a_plain_tensor(y):
    plain = torch.zeros(3)
    plain.data = y[1:]
    plain.add_(1)
    return plain.clone(), y + 0


USES = {
    "as data": as_data_of_a_plain_tensor,
    "new tensors": lambda y: (
        torch.tensor([y.data[1, -1, 0]]),
        torch.asarray(y.detach(), copy=True),
    ),
    "numpy": lambda y: (y.detach().numpy(), np.asarray(y.detach()), y.numpy(force=True)),
    "list": lambda y: (y.tolist(), y[1, -1, 0].item(), int(y[1, -1].argmax())),
    "text": lambda y: [ord(c) for c in f"{y.detach()} {y[1, -1, 0]:.3f} {y[1]!r}"[:2000]],
    "pickle": lambda y: (pickle.loads(pickle.dumps(y)), through_a_file(y[1])),
    "copies": lambda y: (copy.deepcopy(y.detach()), copy.copy(y), torch.as_tensor(y), y.data),
    "dlpack": lambda y: torch.from_dlpack(y.detach()),
    "bits": lambda y: y.detach().view(torch.int64) >> 40,
    "parameter": lambda y: nn.Parameter(y.detach()) * 1,
    "facts": lambda y: (y.stride(), y.mT.is_contiguous(), y.requires_grad, len(y), y.is_leaf),
    "stack": lambda y: (torch.stack([y, y]), torch.cat([y, y.float()], -1), list(y)),
    "empty": lambda y: (y[:0] + 1, y[:, :0].sum(), y[..., :0].sum(-1)),
    "distribution": lambda y: torch.distributions.Categorical(logits=y).entropy(),
    "accuracy": lambda y: (y.topk(2)[1], y.max(-1)[1], (y.argmax(-1) == 3).float().mean()),
    "similarity": lambda y: F.normalize(y[:, 0]) @ F.normalize(y[:, -1]).T,
    "own function": Cube.apply,
    "as a leaf": as_a_leaf,
    "reversal": Reversal.apply,
    "write to a part": write_to_a_part,
    "residual": lambda y: (y + y.tanh()).cumsum(1),
    "vmap": torch.vmap(lambda row: row.sum(0) * 2),
    "compiled": lambda y: torch.compile(lambda y: y.softmax(-1).sum(1), backend="aot_eager")(y),
    "write through numpy": write_through_numpy,
    "inference mode": in_inference_mode,
    "reshape in place": reshape_in_place,
    "into a plain tensor": into_a_plain_tensor,
    "set data": set_data,
}
