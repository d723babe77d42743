"""A last-moment checkpoint that Lightning's `ckpt_path="last"` finds.

`Trainer.save_checkpoint` waits for all ranks and writes on rank 0 alone, so this uses the private
`_checkpoint_connector.dump_checkpoint`.
"""

import contextlib
import itertools
import os
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from sooner.integrations.last_moment import Watch
from sooner.shards import is_shard

# Tells the ranks that come later what the first has saved.
_RECEIPT = ".last-moment"


class LastMoment(Callback):
    def __init__(self, *, is_on: bool) -> None:
        self._is_on = is_on
        self._watch: Watch | None = None
        self._listening = contextlib.ExitStack()
        # The loops' counters after the last whole step. They run ahead during the next.
        self._counters: dict[str, Any] | None = None
        self._step, self._path = 0, ""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_on:
            self._watch = Watch(is_sharded=any(map(is_shard, pl_module.parameters())))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._counters, self._step = None, trainer.global_step
            self._path = _free_path(trainer)
            # Lightning's handler starts a broadcast, whatever collective the others are in.
            self._listening.enter_context(self._watch.listening())

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if self._watch:
            self._watch.stop_if_told()

    on_validation_batch_start = on_train_batch_start

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._watch:
            self._watch.is_updating = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._watch and trainer.global_step > self._step:
            self._mark(trainer)
            self._watch.stop_together_if_told(
                trainer.strategy.root_device, lambda: trainer.save_checkpoint(self._path)
            )
        if self._watch:
            self._watch.is_updating = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch and self._counters:
            self._mark(trainer)

    def _mark(self, trainer: Trainer) -> None:
        self._step = trainer.global_step
        self._counters = {"epoch": trainer.current_epoch, "loop": trainer.fit_loop.state_dict()}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.stop_if_told()
        self._end()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        try:
            if self._watch and self._counters:
                path = getattr(trainer.checkpoint_callback, "last_model_path", "") or self._path
                self._watch.save_after(
                    exception, self._step, os.path.dirname(path), lambda: self._save(trainer, path)
                )
        finally:
            self._end()

    def _end(self) -> None:
        self._watch = self._counters = None
        self._listening.close()

    def _save(self, trainer: Trainer, path: str) -> str | None:
        assert self._counters is not None
        if _has_step(Path(path), self._step):
            return None
        if isinstance(saver := trainer.checkpoint_callback, ModelCheckpoint) and saver.save_last:
            saver.last_model_path = path
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        checkpoint["epoch"] = self._counters["epoch"]
        checkpoint["loops"]["fit_loop"] = self._counters["loop"]
        if "://" in path:
            TorchCheckpointIO().save_checkpoint(checkpoint, path)
            return path
        partial = Path(path).with_name(".partial-last-moment")
        try:
            TorchCheckpointIO().save_checkpoint(checkpoint, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        partial.with_name(_RECEIPT).write_text(f"{self._step} {os.stat(path).st_mtime_ns}")
        return path


def _has_step(path: Path, step: int) -> bool:
    with contextlib.suppress(OSError, ValueError):
        saved, changed = map(int, path.with_name(_RECEIPT).read_text().split())
        return saved >= step and changed == path.stat().st_mtime_ns
    return False


def _free_path(trainer: Trainer) -> str:
    """`last.ckpt`, unless that is another run's."""
    folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    resumed = trainer.ckpt_path and os.path.abspath(trainer.ckpt_path)
    names = (f"last-v{number}.ckpt" if number else "last.ckpt" for number in itertools.count())
    paths = (os.path.join(folder, name) for name in names)
    return next(p for p in paths if not os.path.exists(p) or os.path.abspath(p) == resumed)
