"""What the report says of level "fast": whether it did anything, and how many steps to try."""

from collections.abc import Collection, Sequence

from sooner.runtime.method import Method


def share_of_usual_steps(applied: Collection[str]) -> float:
    """An estimate of how long a run with these methods must be to match a plain one."""
    if "muon" not in applied:
        return 0.9 ** len({"norm_tuning", "short_momentum"}.intersection(applied))
    # Cheaper steps also teach less.
    return 0.65 if "resizing" in applied else 0.55 if "progressive_freezing" in applied else 0.45


def advice_on_steps(methods: Sequence[Method]) -> list[str]:
    own = [method for method in methods if method.levels == ("fast",)]
    applied = [method.name for method in own if method.applied]
    if (share := share_of_usual_steps(applied)) < 1:
        return [
            f"For your usual quality, try {share:.0%} of your usual steps, with the schedule "
            "fitted to them. That is an estimate from other models; `sooner compare` measures it."
        ]
    if any(method.applied is None for method in own):
        return []
    if applied:
        return ["Nothing that was applied is known to save steps, so keep your usual number."]
    return [
        'Level "fast" knows nothing that helps this model and loop, so it is level "safe" here. '
        "Keep your usual number of steps."
    ]
