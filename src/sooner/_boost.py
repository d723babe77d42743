"""The one call."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from sooner.autotune.tuner import Tuner
from sooner.config.files import ConfigSource
from sooner.distributed.ranks import announcing_errors
from sooner.errors import ConfigError, ConfigTypeError, real_number, whole_number
from sooner.run import Run
from sooner.runtime.core import Runtime, runtime_of
from sooner.runtime.epochs import Epochs
from sooner.runtime.support import unwrapped
from sooner.runtime.technique import Technique
from sooner.selection import select


def boost(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    level: str = "safe",
    *,
    config: ConfigSource = None,
    methods: Iterable[Technique] = (),
    skip: Iterable[str] = (),
    total_steps: int | None = None,
    total_seconds: float | None = None,
    epochs: float | None = None,
    loader: Iterable[Any] | None = None,
    pretrained: bool | None = None,
    example: Any = None,
    clip_norm: float | None = None,
    seed: int = 0,
) -> Run:
    """Speed up a training loop, in place. If the call raises, nothing has changed.

    Call it after loading pretrained weights, and before wrapping the model in DDP, copying it
    or loading a checkpoint. A second call for the same model replaces the first.

    Args:
        model: The module that the loop calls.
        optimizer: Any torch optimizer over its parameters, or a list of them. The steps of the
            first count as the run's updates.
        level: "safe" for the same algorithm on the fastest path, "fast" to change the algorithm
            too, or MindSpore's "O0", "O1" or "O2".
        config: A dict, or the path of a JSON, YAML or TOML file.
        methods: Objects from `sooner.methods`. Each replaces the level's own of the same name.
        skip: Names of methods to leave out.
        total_steps: The number of updates that the loop will make.
        total_seconds: The time that the loop may take from this call on. See `Run.finished`.
        epochs: How often the loop goes through `loader`, in place of `total_steps`.
        loader: The training `DataLoader`. It gets workers where that is safe and pays.
        pretrained: Whether the weights are trained already. By default they are examined.
        example: One input of the model. Without it, the first training batch is used.
        clip_norm: The largest gradient norm of an update, after accumulation.
        seed: For the methods' own random choices. No global generator is touched.

    >>> import torch
    >>> model = nn.Linear(4, 2)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> run = boost(model, optimizer, total_steps=100)
    >>> model(torch.ones(8, 4)).sum().backward()
    >>> optimizer.step()
    >>> run.updates
    1
    """
    with announcing_errors(model):
        if total_steps is not None:
            total_steps = whole_number("total_steps", total_steps, minimum=1)
        if total_seconds is not None:
            total_seconds = real_number("total_seconds", total_seconds)
        if loader is not None and not isinstance(loader, Iterable):
            raise ConfigTypeError(f"loader must be the loop's DataLoader, got {loader!r:.60}.")
        if epochs is not None and total_steps is not None:
            raise ConfigError(
                "epochs and total_steps both give the run's length. Pass one of them."
            )
        length = None if epochs is None else Epochs(real_number("epochs", epochs), loader)
        selected = select(level, config, methods, skip, pretrained, clip_norm)
        settings = selected.resolved.config
        runtime = Runtime(
            model,
            optimizer,
            selected.methods,
            make_tuner=Tuner.of,
            total_steps=total_steps or (None if total_seconds else settings.recipe.total_steps),
            total_seconds=total_seconds,
            pretrained=selected.pretrained,
            example=example,
            loader=loader,
            epochs=length,
            seed=whole_number("seed", seed),
            bucket_starts=settings.common.gradient_split_groups,
        )
    runtime.meet_at_set_up()
    return Run(runtime, selected.resolved.level, selected.left_out)


def remove(model: nn.Module) -> None:
    """`Run.remove`, for those who have not kept the `Run`. A plain model is left as it is."""
    if (runtime := runtime_of(unwrapped(model)[0])) is not None:
        runtime.remove()
