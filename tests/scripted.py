"""Small loops for the tests of transforms, and scripted times for the search for compilation."""

import itertools

import torch
from support import sgd

import sooner
from sooner.transforms.base import Transform


class Loop:
    """A boosted loop. `history` has the choices that were at work in each update."""

    def __init__(self, model, *methods, level="O0", **arguments):
        self.model, self.optimizer = model, sgd(model, lr=1e-3)
        self.run = sooner.boost(model, self.optimizer, level, methods=methods, **arguments)
        self.forward, self.history = model, []
        self.tuner = self.run._runtime.tuner
        self.optimizer.register_step_pre_hook(lambda *_: self.history.append(self.at_work))

    @property
    def at_work(self):
        transforms = (m for m in self.run._runtime.methods if isinstance(m, Transform))
        on = (m for m in transforms if m.is_on and not getattr(m, "is_resting", False))
        return {transform.name: transform.choice.value for transform in on}

    def script(self, patch, seconds):
        """An update takes `seconds(at_work)`, so that no test depends on the machine's speed."""
        loop = self

        class Timer:
            def __init__(self, device):
                self.seconds = seconds(loop.at_work)

            def stop(self):
                pass

        patch("sooner.autotune.compile_search.Timer", Timer)
        return self

    def train(self, x, steps):
        for _ in range(steps):
            output = self.forward(x)
            (output[0] if isinstance(output, tuple) else output).sub(1).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def settle(self, x):
        for _ in range(200):
            if self.train(x, 1).tuner.is_settled and self.tuner.idle_updates:
                return self
        raise AssertionError("the choices never settled")

    @property
    def applied(self):
        return self.run.applied

    @property
    def report(self):
        return " ".join(self.run.report().split())


def wide_mlp(inputs=16, outputs=4, width=32):
    """Its middle layers are large enough to be lowered."""
    sizes = [inputs, width, width, width]
    pairs = itertools.pairwise(sizes)
    layers = [part for pair in pairs for part in (torch.nn.Linear(*pair), torch.nn.Tanh())]
    return torch.nn.Sequential(*layers, torch.nn.Linear(width, outputs))
