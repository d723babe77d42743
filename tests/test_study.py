"""The statistics of a comparison, on simulated runs whose true gain is known."""

import math
import random
import zlib

import pytest

from sooner.comparing.comparison import Comparison
from sooner.comparing.study import OutOfTime, Study
from sooner.comparing.trials import Trial
from sooner.comparing.verdict import conclude

STEPS = 1000


class Simulation:
    """A recipe's step teaches `worth` plain steps, and costs `cost` of one."""

    def __init__(self, world, noise=0.3, budget=math.inf, sign=1, ceiling=math.inf):
        self.world, self.noise, self.left, self.sign, self.ceiling = (
            world,
            noise,
            budget,
            sign,
            ceiling,
        )
        self.runs = []

    @property
    def seconds_left(self):
        return self.left

    def remembers(self, recipe, steps):
        return False

    def run(self, name, recipe, steps, seed, reserve):
        def draw(*key):
            return random.Random(zlib.crc32(repr((self.world, *key)).encode())).gauss(0, 1)

        worth = recipe.get("worth", 1) * (1.5 if "useless" in recipe.get("skip", ()) else 1)
        worth /= 2 if "useful" in recipe.get("skip", ()) else 1
        seconds = steps * recipe.get("cost", 1) * math.exp(0.04 * draw(len(self.runs)))
        if seconds + reserve > self.left:
            raise OutOfTime
        self.left -= seconds
        score = min(95 - 20 * (steps * worth / STEPS) ** -0.5, self.ceiling)
        score += self.noise * (draw(seed) + draw(name, steps, seed))
        error = "it broke" if seed >= recipe.get("fails_from", math.inf) else None
        changing = recipe.get("changing", [])
        self.runs.append(
            Trial(name, steps, seed, self.sign * score, seconds, seconds, changing, changing, error)
        )
        return self.runs[-1]


def compared(recipes, world=0, **options):
    simulation = Simulation(world, **options)
    goal = "max" if simulation.sign > 0 else "min"
    study, comparison = Study(simulation, recipes, STEPS, goal, 3), Comparison("", STEPS, goal)
    study.conduct(leaves_methods_out="budget" in options)
    conclude(study, comparison)
    comparison.runs = simulation.runs
    return comparison


@pytest.fixture
def _search_alone(monkeypatch):
    """As when the shortcut finds the case unclear."""
    monkeypatch.setattr(Study, "_take_shortcut", lambda study: None)


@pytest.mark.parametrize("noise", [0.0, 0.3, 2.0])
@pytest.mark.parametrize("ceiling", [math.inf, 60])
def test_recipes_that_equal_plain_win_at_most_once_in_twenty(noise, ceiling):
    recipes = {name: {} for name in "abc"}
    results = [compared(recipes, world, noise=noise, ceiling=ceiling) for world in range(100)]
    assert sum(result.best is not None for result in results) <= 5
    assert all("No recipe wins" in result.verdict for result in results if result.best is None)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("planted", [{"worth": 2}, {"cost": 0.5}, {"worth": 3, "cost": 1.5}])
@pytest.mark.usefixtures("_search_alone")
def test_a_planted_gain_of_two_is_found_and_lies_in_the_interval(planted, sign):
    recipes = {"same": {}, "planted": planted, "slow": {"cost": 2}}
    results = [compared(recipes, world, sign=sign) for world in range(100)]
    found = [result for result in results if result.best == "planted"]
    assert len(found) >= 95
    assert sum(result.interval[0] < 2 < result.interval[1] for result in found) >= 85
    lengths = [result.config["recipe"]["total_steps"] * planted.get("worth", 1) for result in found]
    assert sum(abs(length / STEPS - 1) < 0.1 for length in lengths) >= 90


@pytest.mark.parametrize("steps", [3, 1000])
@pytest.mark.parametrize(
    "planted", [{"worth": 1.5, "cost": 0.9}, {"cost": 0.66}, {"worth": 3, "cost": 1.5}]
)
def test_a_clear_gain_is_named_in_the_time_of_six_plain_runs(monkeypatch, steps, planted):
    monkeypatch.setitem(globals(), "STEPS", steps)
    worth, cost = planted.get("worth", 1), planted["cost"]
    recipes = {"safe": {"cost": min(1, cost)}, "fast": {**planted, "changing": ["m"] * (worth > 1)}}
    results = [compared(recipes, world, noise=0.2) for world in range(40)]
    quick = [r for r in results if r.best and sum(run.seconds for run in r.runs) <= 6 * steps]
    assert len(quick) >= 34
    assert sum(r.interval[0] < worth / cost < r.interval[1] for r in quick) >= 0.9 * len(quick)
    lengths = [result.config["recipe"]["total_steps"] * worth for result in quick]
    assert sum(abs(length / steps - 1) < 0.1 for length in lengths) >= 0.8 * len(quick)


def test_a_recipe_that_fails_in_the_shortcut_gives_way():
    result = compared({"brittle": {"worth": 4, "fails_from": 2}, "sound": {"worth": 1.8}})
    assert (result.best, result.arms[1].outcome) == ("sound", "failed: it broke")


def test_a_budget_is_kept_by_the_shortcut():
    for budget in (0.5, 1.5, 5):
        result = compared({"fast": {"worth": 2}}, budget=budget * STEPS)
        assert sum(run.seconds for run in result.runs) <= budget * STEPS
        assert (result.best is None) == (budget <= 1.5)


def test_a_shorter_plain_run_that_does_as_well_denies_the_win():
    result = compared({"lucky": {}}, noise=0, ceiling=60)
    assert result.best is None
    assert "plain scores about as well in the same time. Try plain with" in result.verdict


def test_a_shorter_plain_run_is_not_advised_where_it_scores_clearly_less():
    results = [compared({"a": {"worth": 1.1}}, world, noise=0.5) for world in range(100)]
    ties = [result for result in results if "about as well" in result.verdict]
    advised = [result for result in ties if "Try plain" in result.verdict]
    assert 0 < len(advised) < len(ties)
    for result in advised:
        full = [run.score for run in result.runs if run.seed > 2 and run.steps == STEPS]
        assert result.arms[0].score - result.arms[-1].score <= max(full) - min(full)


@pytest.mark.usefixtures("_search_alone")
def test_a_short_search_is_confirmed_near_a_length_that_it_tried():
    result = compared({"a": {"worth": 8}}, budget=9 * STEPS)
    own = [run for run in result.runs if run.recipe == "a"]
    tried, confirmed = (
        [run.steps for run in own if (run.seed > 2) == new] for new in (False, True)
    )
    assert min(tried) / 1.16 < confirmed[0] < min(tried)


@pytest.mark.usefixtures("_search_alone")
def test_the_winner_is_confirmed_on_new_seeds_and_losers_are_dropped_early():
    result = compared({"good": {"worth": 2}, "bad": {"worth": 0.3}})
    assert result.verdict.startswith("good reaches the same score ")
    assert result.verdict.endswith("steps instead of 1,000.")
    assert [run.seed for run in result.runs if run.recipe == "good"] == [0, 1, 2, 0, 1, 3, 4, 5]
    assert len([run for run in result.runs if run.recipe == "bad"]) <= 3
    assert [arm.name for arm in result.arms] == ["plain", "good", "bad", "equal time"]


@pytest.mark.usefixtures("_search_alone")
def test_a_leader_that_fails_on_a_new_seed_gives_way():
    result = compared({"brittle": {"worth": 4, "fails_from": 4}, "sound": {"worth": 3.5}})
    assert result.best == "sound"
    assert result.arms[1].outcome == "failed: it broke"


@pytest.mark.usefixtures("_search_alone")
def test_a_budget_is_kept_and_spare_time_leaves_methods_out():
    recipes = {"fast": {"worth": 2, "changing": ["useful", "useless"]}}
    rich = compared(recipes, budget=40 * STEPS)
    assert (rich.best, rich.config["recipe"]["skip"]) == ("fast without useless", ["useless"])
    for budget in (0.5, 1.5, 3, 11):
        poor = compared(recipes, budget=budget * STEPS)
        assert sum(run.seconds for run in poor.runs) <= budget * STEPS
        assert "The budget ended" in poor.notes[0]
        assert (poor.best is None) == (budget < 11)


@pytest.mark.parametrize("epochs", [2, 3, 5, 20])
@pytest.mark.parametrize("noise", [0.0, 0.3, 2.0])
def test_equal_recipes_win_as_seldom_when_the_unit_is_an_epoch(monkeypatch, epochs, noise):
    monkeypatch.setitem(globals(), "STEPS", epochs)
    results = [compared({"a": {}, "b": {}}, world, noise=noise) for world in range(60)]
    assert sum(result.best is not None for result in results) <= 3


def test_every_row_has_a_score_and_the_verdict_names_the_winners_length():
    for world in range(20):
        result = compared({"good": {"worth": 2}, "same": {}, "slow": {"cost": 2}}, world)
        assert all(arm.score is not None for arm in result.arms)
        steps = result.arms[1].steps
        assert f"run {steps:,} steps" in result.verdict
        assert result.config["recipe"]["total_steps"] == steps
