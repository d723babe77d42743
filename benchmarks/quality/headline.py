"""Time to quality of level "fast", beside the arms that a sceptical reader would ask for."""

import re
from functools import partial
from typing import Any

from benchmarks.arms import (
    SAFE_O1,
    Arm,
    Trainer,
    best_eager_mix,
    expert_arms,
    time_in_turns,
    usual_expert,
)
from benchmarks.harness import Options, Results, in_new_process
from benchmarks.quality.headline_tables import ADVISED, all_arms, baseline_seconds
from benchmarks.quality.whole_runs import best_rate, matching_length, train
from benchmarks.tasks import TASKS
from sooner.comparing.recipes import EQUAL_TIME

ARMS = ("plain", "tuned", "safe", "O1", EQUAL_TIME, ADVISED)
# No shorter run can repay a compilation.
_LEAST_SECONDS_TO_COMPILE = 120
_UPDATES_BEFORE_ADVICE = 5
FAST = Arm(boost={"level": "fast"})


def _advised_steps(name: str, steps: int, options: Options) -> int:
    """As the report of a run of the usual length advises."""
    trainer = Trainer(name, Arm(boost={"level": "fast", "total_steps": steps}), options)
    trainer.prepare(steps)
    batches = TASKS[name].batches(options)
    for _ in range(_UPDATES_BEFORE_ADVICE):
        trainer.step(*next(batches))
    advice = re.search(r"try (\d+)% of your usual steps", trainer.run.report())
    return round(steps * int(advice[1]) / 100) if advice else steps


class _Row:
    """One task's runs. Each is saved as it ends."""

    def __init__(self, name: str, results: Results, options: Options) -> None:
        self.name, self.results, self.options, self.task = name, results, options, TASKS[name]
        self.steps = 10 if options.quick else self.task.steps
        self.searches = not (options.quick or self.task.is_held_out)
        self.tuned = self.expert = usual_expert(name, options)
        if options.searches_expert:
            self._search_expert()
        self.rate = options.rate or self.task.rate
        if self.searches and options.rate is None:
            self.rate = best_rate(
                partial(self._merit, "expert", self.expert, self.steps), self.rate
            )

    def _search_expert(self) -> None:
        name, results, options = self.name, self.results, self.options
        native = results.setting["native_bfloat16"] and not self.task.needs_float32
        mix = results.measure(f"mix/{name}", best_eager_mix, name, options, native)
        self.tuned = Arm(tuple(mix["best"]))
        seconds = self.steps * min(mix["seconds"].values())
        if options.compile and seconds > _LEAST_SECONDS_TO_COMPILE:
            self.tuned = self._compiled_if_sooner(self.tuned)
        arms = expert_arms(name, self.tuned, options)
        rounds = 1 if options.quick else 5
        times = results.measure(f"mix/{name}/expert", time_in_turns, name, arms, options, rounds, 3)
        self.expert = arms[min(arms, key=lambda label: times[label]["median_seconds"])]

    def _compiled_if_sooner(self, eager: Arm) -> Arm:
        arms = {"eager": eager, "compiled": Arm((*eager.mix, "compile"))}
        times = self.results.measure(
            f"mix/{self.name}/compile", time_in_turns, self.name, arms, self.options, 4, 4
        )
        totals = {
            label: time["first_step_seconds"] + self.steps * time["median_seconds"]
            for label, time in times.items()
        }
        return arms[min(totals, key=totals.__getitem__)]

    def _trial(self, label: str, arm: Arm, steps: int, rate: float) -> dict[str, Any]:
        key = f"headline/{self.name}/search/{label}, {steps} steps, rate {rate:g}"
        runs = self.results.measure(
            key, train, self.name, {label: (arm, steps)}, self.options, rate, 0, "validation"
        )
        return runs[label]

    def _merit(self, label: str, arm: Arm, steps: int, rate: float) -> float:
        sign = 1 if self.task.data.goal == "max" else -1
        return sign * self._trial(label, arm, steps, rate)["validation"]

    def _contender(self, label: str, arm: Arm, share: float) -> tuple[Arm, int]:
        steps = dict(self.options.lengths).get(label)
        if steps is None:
            steps = round(share * self.steps)
            if self.searches:
                reference = self._trial("expert", self.expert, self.steps, self.rate)
                trial = partial(self._trial, label, arm, rate=self.rate)
                steps = matching_length(reference, trial, steps, self.task.data.goal)
        return arm, steps

    def measure(self) -> None:
        arms = {"expert": (self.expert, self.steps)}
        advised = self.results.measure(
            f"advice/{self.name}",
            in_new_process,
            _advised_steps,
            self.name,
            self.steps,
            self.options,
        )
        share = advised / self.steps if self.task.is_held_out else self.task.share
        arms["fast"] = self._contender("fast", FAST, share)
        if "safe" in self.options.arms:
            arms["safe"] = Arm(boost={}), self.steps
        if "plain" in self.options.arms:
            arms["plain"] = Arm(), self.steps
        others = {"tuned": self.tuned}
        if self.name == "resnet":
            others["O1"] = Arm(boost=SAFE_O1)
        once = {k: (arm, self.steps) for k, arm in others.items() if k in self.options.arms}
        if ADVISED in self.options.arms and arms["fast"][1] != advised:
            once[ADVISED] = FAST, advised
        for seed in self.options.seeds:
            is_first = seed == self.options.seeds[0]
            runs = self._train(f"seed {seed}", {**once, **arms} if is_first else arms, seed)
            share_of_time = runs["fast"]["seconds"] / baseline_seconds(runs)
            # Without a gain, there is no claim to check.
            if is_first and EQUAL_TIME in self.options.arms and share_of_time < 1:
                steps = max(2, round(share_of_time * self.steps))
                self._train(f"{EQUAL_TIME}/seed {seed}", {EQUAL_TIME: (self.expert, steps)}, seed)

    def _train(self, key: str, arms: dict[str, tuple[Arm, int]], seed: int) -> dict[str, Any]:
        key = f"headline/{self.name}/{key}"
        return self.results.measure(key, train, self.name, arms, self.options, self.rate, seed)


def run(results: Results, options: Options) -> str:
    for name in options.tasks:
        _Row(name, results, options).measure()
    return all_arms(results.measurements)
