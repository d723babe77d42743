"""A job's checkpoints, and the save that every way out of it makes."""

from pathlib import Path

from sooner.errors import summarize, warn
from sooner.ft.checkpoints.folder import Checkpoints, Layout
from sooner.ft.loop.progress import Progress
from sooner.optim.optimizers import parameters_of
from sooner.shards import local


class Saver:
    def __init__(self, progress: Progress, folder: Path | None, keep: int) -> None:
        self._progress, self._folder, self._keep = progress, folder, keep
        self.checkpoints: Checkpoints | None = None
        self._last_attempt: int | None = None

    def set_layout(self, parts: list[int]) -> None:
        progress = self._progress
        layout = Layout(
            len(parts), progress.replica.signature, parts[progress.rank], len(set(parts))
        )
        if self.checkpoints is not None:
            self.checkpoints.layout = layout
        elif self._folder is not None:
            self.checkpoints = Checkpoints(self._folder, layout, self._keep, progress.journal.log)
            if progress.rank == 0:
                held = parameters_of(progress.replica.optimizer)
                # With two slots of optimizer state.
                self.checkpoints.warn_if_too_large(3 * sum(local(p.detach()).nbytes for p in held))

    def save(self, kind: str, *, in_background: bool = False) -> None:
        progress, checkpoints = self._progress, self.checkpoints
        if checkpoints is not None and progress.step:
            with progress.bookmarks.between_steps():
                checkpoints.save(progress.step, progress.state, kind, in_background=in_background)

    def wait(self) -> None:
        if self.checkpoints is not None:
            self.checkpoints.wait()

    def save_last_moment(self) -> None:
        """Without collectives. It only warns, since the reason for leaving matters more."""
        progress = self._progress
        try:
            if progress.step is None:
                progress.go_back()
            self.wait()
            step, checkpoints = progress.step, self.checkpoints
            if not (checkpoints and step) or step == self._last_attempt or checkpoints.has(step):
                return
            self._last_attempt = step
            if progress.is_sound():
                return self.save("last-moment")
            problem = "its weights have changed since the update, by a swap or by corruption"
        except (OSError, RuntimeError) as error:
            problem = summarize(error)
        warn(f"rank {progress.rank} did not save step {progress.step}: {problem}.")
