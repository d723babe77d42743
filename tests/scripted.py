"""Scripts the time of each update, so that no test depends on how fast the machine is."""

import itertools

import torch
from support import sgd

import sooner
from sooner.autotune.method import Autotuned
from sooner.runtime.events import StepTimes


class Scripted:
    """A boosted loop whose passes take `seconds(on)`, where `on` holds the choices in force."""

    def __init__(self, model, seconds, *methods, level="O0", **arguments):
        self.model, self.optimizer = model, sgd(model, lr=1e-3)
        self.run = sooner.boost(model, self.optimizer, level, methods=methods, **arguments)
        self.forward, self.history = model, []
        runtime = self.run._runtime
        self.autotuner, stopwatch = runtime.pipeline.supervisor, runtime.passes.stopwatch
        real = stopwatch.end_update

        def note_choices(*_):
            tuned = (method for method in runtime.methods if isinstance(method, Autotuned))
            self.history.append({m.name: m.choice for m in tuned if m.is_on})

        def end_update():
            on, size = self.history[-1], real().size
            return StepTimes(0.0, seconds(on), 0.0, 0.1 - 0.05 * ("fused_optimizer" in on), size, 0)

        stopwatch.end_update = end_update
        self.optimizer.register_step_pre_hook(note_choices)

    def train(self, x, steps):
        for _ in range(steps):
            output = self.forward(x)
            (output[0] if isinstance(output, tuple) else output).sub(1).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def settle(self, x):
        for _ in range(200):
            if self.train(x, 1).autotuner.is_settled:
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
