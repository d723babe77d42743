import pytest

from benchmarks import tables
from benchmarks.arms import SAFE_O1, Arm, Trainer
from benchmarks.harness import Results
from benchmarks.quality import headline_tables, whole_runs
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_takes_a_step(options, name):
    trainer = Trainer(name, Arm(("channels_last", "fused")), options)
    first = next(trainer.model.parameters())
    before = first.clone()
    trainer.step(*next(WORKLOADS[name].batches(options)))
    assert first.isfinite().all()
    assert not first.equal(before)


def test_a_whole_run_in_its_own_process(options):
    result = whole_runs.train("resnet", {"O1": (Arm(boost=SAFE_O1), 2)}, options, 0.1, 0)["O1"]
    assert {"less_bn", "grad_freeze"} <= set(result["applied"])
    assert 0 < result["test"] < 100
    assert 0 < result["validation_seconds"] < result["seconds"]


def test_results_resume_and_are_not_mixed_between_machines(tmp_path):
    path = tmp_path / "results.json"
    assert Results(path, {"cpu": "a"}).measure("key", lambda: 1) == 1
    assert Results(path, {"cpu": "a"}).measure("key", lambda: 2) == 1
    with pytest.raises(SystemExit, match="another --out"):
        Results(path, {"cpu": "b"})


@pytest.mark.parametrize(
    ("task", "score", "is_reached"),
    [("gpt", 1.9, True), ("gpt", 2.1, False), ("resnet", 2.1, True), ("resnet", 1.9, False)],
)
def test_a_run_that_misses_the_score_gets_no_ratio(task, score, is_reached):
    expert = {"steps": 10, "seconds": 7.0, "test": 2.0, "peak_mib": 1}
    runs = {"expert": expert, "fast": {**expert, "seconds": 2.0, "test": score}}
    assert ("3.50" in headline_tables.all_arms({f"headline/{task}/seed 0": runs})) == is_reached


@pytest.mark.parametrize(
    ("fast", "advised", "shown"),
    [(1.9, 1.7, "**4.00×**"), (2.1, 1.7, "**2.00×**"), (2.1, 1.9, "Score not reached")],
)
def test_the_headline_is_the_shorter_run_that_reaches_the_experts_score_on_its_own_seeds(
    fast, advised, shown
):
    def run(seconds, test):
        return {"steps": 10, "seconds": seconds, "test": test, "peak_mib": 1}

    measurements = {
        f"headline/gpt/seed {seed}": {"expert": run(8, expert), "fast": run(2, fast)}
        for seed, expert in enumerate((1.8, 2.0, 2.2))
    }
    measurements["headline/gpt/seed 0"]["advised"] = run(4, advised)
    assert headline_tables.gains(measurements).splitlines()[-1].split(" | ")[2] == shown


def test_the_marked_tables_are_those_of_the_records():
    pages = [path.read_text("utf-8") for path in tables.PAGES]
    assert all(tables.rebuilt(page) == page for page in pages)
    assert all(any(f"<!-- table: {name} -->" in page for page in pages) for name in tables.TABLES)
