"""A last-moment checkpoint that the Trainer's `resume_from_checkpoint` reads.

A callback gets neither the Trainer nor its exceptions. So this one finds the Trainer among its
callers, and uses three private methods: `_run_epoch`, `_save_checkpoint` and `_save_rng_state`.
"""

import contextlib
import copy
import inspect
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from sooner.integrations.last_moment import Watch
from sooner.profile.randomness import Generators
from sooner.shards import is_shard


class LastMoment(TrainerCallback):
    def __init__(self, *, is_on: bool) -> None:
        self._is_on = is_on
        self._guard: _Guard | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        trainer = calling_trainer() if self._is_on and not state.is_hyper_param_search else None
        if trainer is not None:
            vars(trainer).pop("_run_epoch", None)
            self._guard = _Guard(trainer)
            vars(trainer)["_run_epoch"] = self._guard.run_epoch

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._guard:
            self._guard.begin_step()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._guard:
            self._guard.watch.is_updating = True

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._guard:
            self._guard.end_step()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._guard and self._guard.is_in_epoch:
            self._guard.watch.stop_if_told()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._guard:
            vars(self._guard.trainer).pop("_run_epoch", None)
        self._guard = None


def calling_trainer() -> Any:
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


class _Guard:
    def __init__(self, trainer: Any) -> None:
        self.trainer, self._run_epoch, self.is_in_epoch = trainer, trainer._run_epoch, False
        has_shards = any(map(is_shard, trainer.model.parameters()))
        self.watch = Watch(is_sharded=has_shards or trainer.is_fsdp_enabled)
        self._first_step = trainer.state.global_step
        # The random states as a resume should find them, while a step is under way.
        self._generators = Generators(trainer.model)
        self._random: list[Any] | None = None

    def run_epoch(self, *args: Any, **kwargs: Any) -> None:
        trainer, watch = self.trainer, self.watch
        self._random, self.is_in_epoch = self._generators.states(), True
        with watch.listening():
            try:
                self._run_epoch(*args, **kwargs)
                watch.stop_if_told()
                self._stop_together_if_told()
            except BaseException as error:
                if (step := trainer.state.global_step) > self._first_step:
                    watch.save_after(error, step, str(trainer.args.output_dir), self._save)
                raise
            finally:
                self.is_in_epoch = False

    def begin_step(self) -> None:
        self.watch.stop_if_told()
        self._stop_together_if_told()
        self._random = self._random or self._generators.states()

    def end_step(self) -> None:
        self._random, self.watch.is_updating = None, False

    def _stop_together_if_told(self) -> None:
        trainer = self.trainer
        self.watch.stop_together_if_told(
            trainer.args.device, lambda: trainer._save_checkpoint(trainer.model_wrapped, None)
        )

    def _save(self) -> Path | None:
        trainer = self.trainer
        name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        path = Path(trainer.args.output_dir, name)
        if self._random is not None:
            self._generators.restore(self._random)
        # The Trainer writes that file last.
        if is_new := not (path / TRAINER_STATE_NAME).exists():
            partial = path.with_name(".partial-last-moment")
            try:
                shutil.rmtree(partial, ignore_errors=True)
                self._save_alone(partial)
                (partial / name / "rng_state.pth").unlink(missing_ok=True)
                torch.save(trainer.args, partial / name / TRAINING_ARGS_NAME)
                shutil.rmtree(path, ignore_errors=True)
                (partial / name).rename(path)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        if is_new or trainer.args.world_size > 1:
            trainer._save_rng_state(str(path))
        return path if is_new else None

    def _save_alone(self, folder: Path) -> None:
        """As a Trainer without peers would, whichever rank this is."""
        alone = copy.copy(self.trainer)
        alone.args = copy.copy(alone.args)
        vars(alone.args).update(distributed_state=None, output_dir=str(folder), push_to_hub=False)
        with contextlib.ExitStack() as undo:
            for module in alone.model.modules():
                if hasattr(type(module), "should_save_on_this_rank"):
                    vars(module)["should_save_on_this_rank"] = bool
                    undo.callback(vars(module).pop, "should_save_on_this_rank")
            alone._save_checkpoint(alone.model, None)
