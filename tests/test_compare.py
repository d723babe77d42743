"""`sooner compare` and `sooner explain`, with real processes."""

import functools
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from networks import mlp6
from support import sgd

import sooner
from sooner import methods as m
from sooner.cli import main
from sooner.comparing import processes
from sooner.comparing.recipes import as_config
from sooner.errors import ConfigError

SAMPLE = Path(__file__).parent / "samples" / "comparison-v1.json"
MARKUP = "<b>[red]$x$</b>\x1b[2J"
TASKS = """
import os, signal, time
import torch
from helper import PAUSE

def task(boost, steps, seed):
    "With clipping a step teaches four times as much. Each clip_norm above 1 is another mishap."
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    detail = boost(model, optimizer).report()
    for _ in range(steps):
        time.sleep(PAUSE)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    if "norm of 2" in detail:
        raise KeyError("<i>mine</i>")
    if "norm of 3" in detail:
        time.sleep(100)
    if "norm of 4" in detail:
        os.kill(os.getpid(), signal.SIGKILL)
    if "norm of 5" in detail:
        return float("nan")
    return -((steps * (4 if "clip_norm" in detail else 1)) ** -0.5)

def lazy(boost, steps, seed):
    return 1.0

def stubborn(boost, steps, seed):
    return task(boost, 7, seed)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(TASKS)
    (tmp_path / "helper.py").write_text("PAUSE = 0.01")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def clipping(name, norm):
    return ["--recipe", f"{name}={json.dumps({'level': 'O0', 'clip_norm': norm})}"]


def test_the_command_names_the_winner_survives_bad_arms_and_resumes(folder, capsys, monkeypatch):
    command = [
        "compare",
        "train.py:task",
        "--steps",
        "40",
        "--goal",
        "max",
        "--only",
        "--timeout",
        "3s",
    ]
    command += clipping(MARKUP, 1)
    mishaps = [word for norm in range(2, 6) for word in clipping(f"bad{norm}", norm)]
    assert main(command + mishaps) == 0
    output, result = capsys.readouterr(), sooner.Comparison.load("sooner-compare/comparison.json")
    assert "\x1b" not in output.out + output.err
    assert "<b>[red]$x$</b>\\x1b[2J reaches the same score" in output.out
    assert "left" in output.err
    assert result.best == MARKUP
    errors = {run.recipe: run.error + run.traceback for run in result.runs if run.error}
    assert 'raise KeyError("<i>mine</i>")' in errors["bad2"]
    assert "did not end within 3 s" in errors["bad3"]
    assert "memory runs out" in errors["bad4"]
    assert "returned nan" in errors["bad5"]
    page = Path("sooner-compare/report.html").read_text("utf-8")
    assert "&lt;b&gt;[red]$x$" in page
    assert not any(part in page for part in ("<b>", "<i>", "<script", "http:", "https:"))
    model = mlp6()
    run = sooner.boost(model, sgd(model), config="sooner-compare/best.json")
    assert (run.applied, run.as_dict()["level"]) == (["clip_norm"], "O0")
    assert result.config["recipe"]["total_steps"] == 10

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(processes.Processes, "call", interrupt)
    assert main(command) == 0
    assert sooner.Comparison.load("sooner-compare/comparison.json").verdict == result.verdict
    (folder / "helper.py").write_text("PAUSE = 0.02")
    assert main(command) == 130
    assert len(list(folder.glob("sooner-compare/comparison-before-*.json"))) == 1


@pytest.mark.parametrize(
    ("task", "status", "message"),
    [
        ("train.py:lazy", 1, "never calls boost"),
        ("train:stubborn", 1, "asked for 40 steps and made 7"),
        ("train.py:tsak", 2, "Did you mean 'task'"),
        ("absent.py:task", 2, "does not exist"),
        ("train.py", 2, "FILE:FUNCTION"),
    ],
)
def test_exit_codes(folder, capsys, task, status, message):
    assert main(["compare", task, "--steps", "40", "--goal", "max"]) == status
    assert message in capsys.readouterr().err


def test_a_script_without_a_main_guard_compares_its_own_function(folder):
    call = """
        import sooner
        recipes = {"mine": {"level": "O0", "clip_norm": 1}}
        print(sooner.compare(task, steps=40, goal="max", recipes=recipes).best)
    """
    (folder / "script.py").write_text(TASKS + textwrap.dedent(call))
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "mine\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": lambda boost, steps, seed: 0}, "top level of a .py file"),
        ({"task": functools.partial(clipping, 1)}, r"must be def task\(boost, steps, seed\)"),
        ({"goal": "maximum"}, "Did you mean 'max'"),
        ({"recipes": {"a": {"levle": "fast"}}}, "Did you mean 'level'"),
        ({"recipes": {"a": {"level": "fats"}}}, "Recipe 'a': Unknown level"),
        ({"recipes": {"plain": {}}}, "cannot be named"),
        ({"seeds": 0}, "at least 1"),
    ],
)
def test_bad_arguments(folder, change, message):
    with pytest.raises(ConfigError, match=message):
        sooner.compare(**{"task": "train.py:task", "steps": 40, "goal": "max", **change})


def test_any_recipe_of_sooners_own_methods_comes_back_from_its_config():
    recipe = {
        "level": "fast",
        "skip": "resizing",
        "methods": [m.Accumulation(3), m.Muon(rate=0.01)],
    }
    recipe |= {"config": {"schedule": {"use": False}}, "pretrained": True, "clip_norm": 2.0}
    models = [mlp6(), mlp6()]
    direct = sooner.boost(models[0], sgd(models[0]), total_steps=50, **recipe)
    config = as_config(recipe, 50)
    assert sooner.boost(models[1], sgd(models[1]), config=config).report() == direct.report()
    assert config["recipe"]["methods"] == {
        "grad_accumulation": {"window": 3},
        "muon": {"rate": 0.01},
    }
    with pytest.raises(ConfigError, match="is for level 'fast', but 'O1'"):
        sooner.boost(models[0], sgd(models[0]), "O1", config=config)


def test_explain_says_first_that_the_loader_is_the_bottleneck(folder, capsys):
    (folder / "helper.py").write_text("PAUSE = 0.05")
    assert main(["explain", "train.py:task"]) == 0
    output = capsys.readouterr().out
    assert output.startswith("The data loader is the bottleneck")
    assert all(f"Level {level!r}" in output for level in ("safe", "O1", "fast"))
    assert "skipped resizing" in " ".join(output.split())


def test_the_stored_sample_opens_and_a_newer_format_is_refused(tmp_path):
    sample = sooner.Comparison.load(SAMPLE)
    sample.save(path := tmp_path / "copy.json")
    assert json.loads(path.read_text()) == json.loads(SAMPLE.read_text())
    assert sample.interval[0] < sample.gain < sample.interval[1]
    path.write_text(json.dumps({"version": 2}))
    with pytest.raises(ConfigError, match="Upgrade sooner"):
        sooner.Comparison.load(path)
