"""Gives Hugging Face's Trainer and Lightning's the callback that a user would add."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from sooner.script.discovery import Discovery
from sooner.script.imports import after_import
from sooner.script.models import name_of
from sooner.script.session import Session


def watch(session: Session, discovery: Discovery) -> None:
    after_import("transformers.trainer", functools.partial(_hugging_face, session, discovery))
    for package, use in (("lightning.pytorch", _add_callback), ("pytorch_lightning", _tell_length)):
        join = functools.partial(use, session, discovery)
        after_import(f"{package}.trainer.trainer", functools.partial(_before_fit, join))


def _hugging_face(session: Session, discovery: Discovery, module: ModuleType) -> None:
    build = module.Trainer.__init__

    @functools.wraps(build)
    def build_with_callback(trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        build(trainer, *args, **kwargs)
        from sooner.integrations.huggingface import HuggingFaceCallback

        callbacks = trainer.callback_handler.callbacks
        if not session.is_on or any(isinstance(c, HuggingFaceCallback) for c in callbacks):
            return
        session.check_options()

        class Sooner(HuggingFaceCallback):
            def on_train_begin(self, *args: Any, **objects: Any) -> None:
                with session.boosting(name := name_of(objects["model"])):
                    super().on_train_begin(*args, **objects)
                    assert self.run is not None
                    session.follow(name, self.run)
                discovery.dismiss()

        trainer.add_callback(callback := Sooner(**session.options))
        with session.boosting(name_of(trainer.model)):
            objects = {"model": trainer.model, "optimizer": trainer.optimizer}
            callback.on_init_end(trainer.args, trainer.state, trainer.control, **objects)

    module.Trainer.__init__ = build_with_callback


def _before_fit(join: Any, module: ModuleType) -> None:
    fit = module.Trainer.fit

    @functools.wraps(fit)
    def joined_fit(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with join(trainer):
            return fit(trainer, *args, **kwargs)

    module.Trainer.fit = joined_fit


@contextlib.contextmanager
def _add_callback(session: Session, discovery: Discovery, trainer: Any) -> Iterator[None]:
    from sooner.integrations.lightning import LightningCallback

    class Sooner(LightningCallback):
        def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
            self.can_boost = False
            with session.boosting(name_of(pl_module)):
                super().setup(trainer, pl_module, stage)
                self.can_boost = True

        def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
            if self.can_boost:
                with session.boosting(name := name_of(pl_module)):
                    super().on_fit_start(trainer, pl_module)
                    for run in self.runs:
                        session.follow(name, run)
            discovery.dismiss()

    has_callback = any(isinstance(c, LightningCallback) for c in trainer.callbacks)
    if session.is_on and not (_spawns(trainer) or has_callback):
        session.check_options()
        trainer.callbacks.insert(0, Sooner(**session.options))
    yield


@contextlib.contextmanager
def _tell_length(session: Session, discovery: Discovery, trainer: Any) -> Iterator[None]:
    """The package `pytorch_lightning` does not take the callbacks of `lightning`."""
    from sooner.integrations.metrics import log_to_lightning
    from sooner.integrations.staged import may_stop_early

    class Sooner(sys.modules["pytorch_lightning"].Callback):  # type: ignore[misc]
        def on_train_end(self, trainer: Any, pl_module: Any) -> None:
            log_to_lightning(trainer, session.journal.runs)

    callback = Sooner()
    if not _spawns(trainer):
        trainer.callbacks.insert(0, callback)
    is_cap = may_stop_early(trainer.callbacks)
    session.find_length = lambda: math.inf if is_cap else trainer.estimated_stepping_batches
    try:
        yield
    finally:
        session.find_length = None
        trainer.callbacks = [other for other in trainer.callbacks if other is not callback]


def _spawns(trainer: Any) -> bool:
    """Such a strategy pickles the trainer. Its processes find their models themselves."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"
