"""`boost` inside Hugging Face's Trainer."""

from typing import Any

from transformers import TrainerCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from sooner._torch_private import without_compiler
from sooner.errors import ConfigError
from sooner.integrations.huggingface_last_moment import LastMoment, calling_trainer
from sooner.integrations.metrics import metrics_of
from sooner.integrations.staged import Habits, StagedBoost, may_stop_early
from sooner.run import Run


class HuggingFaceCallback(LastMoment):
    """Takes the arguments of `sooner.boost`, and finds `total_steps` itself.

    Once training has begun, `run` holds the `Run`. With `last_moment`, a signal or a dead peer
    makes the Trainer save a checkpoint of its last step.
    """

    def __init__(self, level: str = "safe", *, last_moment: bool = True, **options: Any) -> None:
        super().__init__(is_on=last_moment)
        self._staged = StagedBoost(level, options)
        self.run: Run | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        _refuse_unsupported(args)
        model = objects["model"]
        self._staged.operate(without_compiler(model), objects.get("optimizer"))

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        _refuse_unsupported(args)
        super().on_train_begin(args, state, control)
        trainer = calling_trainer()
        is_cap = trainer is not None and may_stop_early(trainer.callback_handler.callbacks)
        habits = Habits(
            steps=None if is_cap else state.max_steps,
            accumulates=args.gradient_accumulation_steps > 1,
            clips=bool(args.max_grad_norm),
            compiles=bool(args.torch_compile),
            is_distributed=args.world_size > 1,
        )
        model = without_compiler(objects["model"])
        self._staged.release_all_but([model])
        self.run = self._staged.boost(
            model, objects["optimizer"], habits, resumes=state.global_step > 0
        )

    def on_log(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """With the last log. `Trainer.log` would add to the history that scripts index into."""
        if self.run is None or "train_runtime" not in (objects.get("logs") or ()):
            return
        if (trainer := calling_trainer()) is not None and (metrics := metrics_of([self.run])):
            for callback in trainer.callback_handler.callbacks:
                if isinstance(callback, TrainerCallback) and _is_logger(callback):
                    callback.on_log(args, state, control, **objects | {"logs": dict(metrics)})


def _is_logger(callback: TrainerCallback) -> bool:
    """A callback of the user's own may expect its usual keys in every log."""
    return isinstance(callback, tuple(INTEGRATION_TO_CALLBACK.values()))


def _refuse_unsupported(args: Any) -> None:
    if args.deepspeed:
        raise ConfigError(
            "DeepSpeed takes over the optimizer, so it cannot be boosted. Use DDP or FSDP2."
        )
    if args.n_gpu > 1:
        raise ConfigError(
            "With several GPUs in one process, the Trainer uses DataParallel, which cannot be "
            "boosted. Launch with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
