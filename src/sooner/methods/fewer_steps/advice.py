"""What the report says of level "fast": whether it did anything, and how many steps to try."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from sooner.methods.fewer_steps.muon import Muon
from sooner.profile.architectures import Architecture
from sooner.runtime.method import Method

# A run that is too short loses quality, and one that is too long only time. So each share lies
# above those that were measured, and Muon's lead fades between these two lengths.
_SHORT_RUN, _LONG_RUN = 1000, 3000
_WITH_MUON, _WITH_CHEAPER_STEPS, _OTHERWISE = 0.7, 0.75, 0.9
_WITH_SOAP, _VISION_TRANSFORMER = 0.8, 0.6
# On text, part of the gain comes from how embeddings and positions start. An encoder with a
# decoder gained least.
_INITIALISED_LANGUAGE_MODEL, _DECODER, _OTHER_LANGUAGE_MODEL = 0.5, 0.6, 0.8
# A longer plain run has had the time to fit its head.
_WITH_SOLVED_HEAD, _SHORT_FINE_TUNING = 0.8, 400


def share_of_usual_steps(
    applied: Collection[str],
    updates: float | None,
    muon_interval: int = 1,
    is_language_model: bool = False,
    is_vision_transformer: bool = False,
    predicts_its_tokens: bool = False,
) -> float:
    """An estimate of how long a run with these methods must be to match a plain one."""
    if "solved_head" in applied:
        return _WITH_SOLVED_HEAD if (updates or math.inf) <= _SHORT_FINE_TUNING else 1.0
    if "soap" in applied:
        return _WITH_SOAP
    if "muon" not in applied:
        return _OTHERWISE if "norm_tuning" in applied else 1.0
    # Muon takes smaller steps in a loop without a schedule, and fewer with an interval.
    if "schedule" in applied or muon_interval > 1:
        return _OTHERWISE
    is_cheaper = "resizing" in applied or "progressive_freezing" in applied
    share = _WITH_CHEAPER_STEPS if is_cheaper else _WITH_MUON
    if is_vision_transformer:
        share = _VISION_TRANSFORMER
    elif is_language_model and "initialisation" in applied:
        share = _INITIALISED_LANGUAGE_MODEL
    elif is_language_model:
        share = _DECODER if predicts_its_tokens else _OTHER_LANGUAGE_MODEL
    length = min(max(updates or _LONG_RUN, _SHORT_RUN), _LONG_RUN)
    faded = math.log(length / _SHORT_RUN, _LONG_RUN / _SHORT_RUN)
    return math.ceil(round(20 * (share + faded * (_OTHERWISE - share)), 6)) / 20


def facts_of(model: Architecture | None, muon_interval: int) -> dict[str, Any]:
    """The last arguments of `share_of_usual_steps`."""
    names = ("is_language_model", "is_vision_transformer", "predicts_its_tokens")
    facts = {name: getattr(model, name) for name in names} if model else {}
    return {"muon_interval": muon_interval, **facts}


def facts_of_muon(methods: Sequence[Method]) -> dict[str, Any]:
    muon = next((method for method in methods if isinstance(method, Muon)), None)
    return {} if muon is None else facts_of(muon.architecture, muon.interval)


def advice_on_steps(methods: Sequence[Method]) -> list[str]:
    own = [method for method in methods if method.levels == ("fast",)]
    applied = [method.name for method in own if method.applied]
    updates = own[0].context.budget.expected_updates if own else None
    if (share := share_of_usual_steps(applied, updates, **facts_of_muon(own))) < 1:
        return [
            f"For your usual quality, try {share:.0%} of your usual steps, with the schedule "
            "fitted to them. That is a cautious estimate from other models, not a measurement of "
            "yours. To check it, hold the shorter run's validation score against a plain run's, "
            "or let `sooner compare` search for the length."
        ]
    if any(method.applied is None for method in own):
        return []
    if applied:
        return ["Nothing that was applied is known to save steps, so keep your usual number."]
    return [
        'Level "fast" knows nothing that helps this model and loop, so it is level "safe" here. '
        "Keep your usual number of steps."
    ]
