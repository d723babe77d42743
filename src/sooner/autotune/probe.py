"""Rehearses training passes on the user's model and batch, to time and to check them."""

import functools
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sooner.errors import summarize
from sooner.graph.nested import leaves, tensors_in
from sooner.graph.sandbox import Inputs, device_of, run_sandboxed
from sooner.graph.trace import Trace, memory_of, trace_forward
from sooner.runtime.method import Call, Method

Result = TypeVar("Result")

# Comparing samples spares the memory that whole copies of the gradients would take.
_SAMPLE_SIZE = 4096


@dataclass
class Observation:
    """What one forward and backward pass computed."""

    dtypes: list[torch.dtype] = field(default_factory=list)
    shapes: list[torch.Size] = field(default_factory=list)
    # A sample of the columns of each floating-point output, with one row for each example.
    outputs: list[Tensor] = field(default_factory=list)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    saved_bytes: int = 0
    is_random: bool = False


class Probe:
    """Nothing that it does shows in weights, buffers, gradients or random generators."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        inputs: Inputs,
        agree: Callable[[Any], Any],
        rehearse: Callable[[Call, Sequence[Method]], AbstractContextManager[Any]],
    ) -> None:
        self.model, self.inputs, self.agree = model, inputs, agree
        self.device = device_of(model)
        self.failure = ""
        # Seconds and page faults of every timed pass.
        self.timings: list[tuple[float, int]] = []
        self.started = time.perf_counter()
        self._forward, self._rehearse = forward, rehearse
        self._cotangents: dict[tuple[Any, ...], Tensor] = {}

    @functools.cached_property
    def trace(self) -> Trace | None:
        """None, with the cause in `failure`, if the model cannot be run on the side."""
        try:
            return trace_forward(self.model, self._forward, self.inputs)
        except Exception as error:
            self.failure = f"the model could not be probed ({summarize(error)})"
            return None

    def clock(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def run(self, methods: Sequence[Method], action: Callable[[], Result]) -> Result:
        """Call `action` in place of the model's forward, with `methods` at work."""

        def rehearsed() -> Result:
            with self._rehearse(Call(action, (), {}), methods) as output:
                result: Result = output
                return result

        return self._sandboxed(rehearsed)

    def forward(self, methods: Sequence[Method], read: Callable[[Any], Result]) -> Result:
        """What `read` finds in the output of a forward pass."""

        def passed() -> Result:
            with self._forward_pass(methods, Tensor.detach) as output:
                return read(output)

        return self._sandboxed(passed)

    def time(self, methods: Sequence[Method]) -> float:
        """Seconds for a forward and a backward pass."""

        def timed() -> float:
            faults, start = _page_faults(), self.clock()
            with self._forward_pass(methods, Tensor.detach) as output:
                self._backward(output)
            seconds = self.clock() - start
            self.timings.append((seconds, _page_faults() - faults))
            return seconds

        return self._sandboxed(timed)

    def observe(
        self, methods: Sequence[Method], *, quiet: bool, perturbed: bool = False
    ) -> Observation:
        """`quiet` turns dropout off. `perturbed` rounds weights to bfloat16, and reseeds."""
        seen = Observation()

        def observed() -> None:
            for module in self.trace.stochastic if self.trace and quiet else ():
                module.training = False
            for name, parameter in self.model.named_parameters():
                if parameter.requires_grad:
                    hook = functools.partial(_sample_gradient, seen.gradients, name)
                    parameter.register_post_accumulate_grad_hook(hook)
            sizes: dict[int, int] = dict.fromkeys(map(memory_of, self.model.parameters()), 0)

            def count(saved: Tensor) -> Tensor:
                if memory := memory_of(saved):
                    sizes.setdefault(memory, saved.untyped_storage().nbytes())
                return saved.detach()

            random_state = self._random_state()
            with self._forward_pass(methods, count) as output:
                seen.is_random = not torch.equal(random_state, self._random_state())
                seen.saved_bytes = sum(sizes.values())
                _describe(output, seen)
                self._backward(output)

        self._sandboxed(observed, perturbed)
        return seen

    def _random_state(self) -> Tensor:
        on_gpu = self.device.type == "cuda"
        return torch.cuda.get_rng_state(self.device) if on_gpu else torch.get_rng_state()

    def _sandboxed(self, action: Callable[[], Result], perturbed: bool = False) -> Result:
        overwritten = self.trace.overwritten if self.trace else set()

        def weights(name: str, weight: Tensor) -> Tensor:
            if perturbed and weight.dim() > 1 and weight.is_floating_point():
                return weight.bfloat16().to(weight.dtype, copy=True)
            return weight.clone() if name in overwritten else weight

        return run_sandboxed(self.model, action, seed=int(perturbed), weights=weights)

    @contextmanager
    def _forward_pass(
        self, methods: Sequence[Method], pack: Callable[[Tensor], Tensor]
    ) -> Iterator[Any]:
        inputs = self.inputs.copy()
        call = Call(self._forward, inputs.args, inputs.kwargs)
        with ExitStack() as rehearsal:
            # The hooks also keep this pass out of a checkpoint that encloses the model.
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
                output = rehearsal.enter_context(self._rehearse(call, methods))
            yield output

    def _backward(self, output: Any) -> None:
        """The user's loss is unknown, unless the model returns it: fixed noise stands in."""
        trained = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if not trained:
            raise ValueError("it returns no tensor that needs a gradient")
        roots = trained[:1] if trained[0].dim() == 0 else trained
        with torch.autocast(self.device.type, enabled=False):
            torch.autograd.backward(roots, [self._cotangent(root) for root in roots])

    def _cotangent(self, output: Tensor) -> Tensor:
        key = (output.shape, output.dtype, output.device)
        if key not in self._cotangents:
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            self._cotangents[key] = noise.to(output)
        return self._cotangents[key]


def _page_faults() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _stride_for(size: int) -> int:
    """Odd, so that it does not fall in step with the usual widths."""
    return size // _SAMPLE_SIZE | 1


def _sample_gradient(samples: dict[str, Tensor], name: str, parameter: Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None
    if gradient is None:
        return
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    stride = _stride_for(values.numel())
    sample = values.flatten()[::stride].abs() if values.is_complex() else values.flatten()[::stride]
    # The factor lets each sample weigh as much as its whole tensor would.
    samples[name] = samples.get(name, 0) + sample.float().cpu() * math.sqrt(stride)


def _describe(output: Any, seen: Observation) -> None:
    for leaf in leaves(output):
        # Tensors inside other objects, such as a distribution, cannot be cast back.
        held = [leaf] if isinstance(leaf, Tensor) else getattr(leaf, "__dict__", {}).values()
        seen.dtypes += [value.dtype for value in held if isinstance(value, Tensor)]
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel():
            rows = leaf.detach().reshape(len(leaf) if leaf.dim() else 1, -1)
            seen.shapes.append(leaf.shape)
            seen.outputs.append(rows[:, :: _stride_for(rows.shape[1])].float().cpu().clone())
