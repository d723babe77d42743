"""Whether the run began with fresh or with trained weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sooner.graph.freshness import sign_of_training

if TYPE_CHECKING:
    from sooner.runtime.core import Runtime


class Origin:
    """Judged when first asked, and kept in checkpoints: by then any model looks trained."""

    def __init__(self, engine: Runtime, pretrained: bool | None) -> None:
        self._engine = engine
        self.verdict = None if pretrained is None else (pretrained, "as you said")

    @property
    def is_pretrained(self) -> bool:
        if self.verdict is None:
            sign = sign_of_training(self._engine.network)
            found = (sign is not None, sign or "no weight shows a sign of training")
            self.verdict = self._engine.workers.agree(found)
        return self.verdict[0]
