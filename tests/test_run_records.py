"""What `sooner run` says and keeps of real scripts: sweeps, threads, signals and notebooks."""

import json
import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from launching import START, sooner_run, write

from sooner.cli import main
from sooner.records import store
from sooner.records.record import Record

EPOCHS = """
    model = convolutional()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(int(sys.argv[2])):
        print(f"score={-classify(model, optimizer, 10):.4f}")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def records():
    return list(store.newest(None, pytest.fail))


def line(start, result):
    (found,) = re.findall(rf"(?m)^  {start}: (.*)", result.stderr)
    return found


def test_a_record_holds_the_run_and_no_secret(cache_folder):
    write("""
        import os
        model = named("Model")
        optimizer = sgd(model)
        for _ in range(3):
            print("acc", train(model, optimizer, 1), os.environ["SOONER_RETUNE"])
    """)
    options = ["--json", "run.json", "--score", r"acc (\S+)", "--goal", "min", "--retune"]
    arguments = ["--rate", "0.5", "--name", "hunter2", "--token", "12345", "db=hunter2"]
    result = sooner_run(*options, "train.py", *arguments, API_KEY="hunter2")
    losses = [float(loss) for loss in re.findall(r"acc (\S+) 1", result.stdout)]
    (record,) = records()
    assert record == Record.from_json(Path("run.json").read_bytes())
    assert (record.status, record.updates, record.score) == ("finished", 3, losses[-1])
    assert [point.loss for point in record.curve] == pytest.approx(losses, rel=1e-4)
    assert [(score.update, score.value) for score in record.scores] == list(enumerate(losses, 1))
    assert [(network.name, network.parameters) for network in record.networks] == [("Model", 8)]
    assert record.arguments[:3] == ["--rate", "0.5", "--name"]
    for path in (Path("run.json"), *store.folder().iterdir()):
        assert not re.search(r'hunter2|"12345"|acc ', path.read_text())
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert stat.S_IMODE(store.folder().stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("end", "status"), [("os.kill(os.getpid(), 15)", "unfinished"), ("1 / 0", "failed")]
)
def test_a_run_that_is_cut_off_has_named_its_algorithm_and_left_its_record(end, status):
    write(EPOCHS + f"    import os; {end}")
    result = sooner_run("--level", "fast", "--score", "score=(.*)", "train.py", "--epochs", "2")
    assert result.returncode == (1 if status == "failed" else -signal.SIGTERM)
    assert re.match("sooner: from here on Sequential trains with .*muon", result.stderr)
    (record,) = records()
    assert (record.status, "muon" in record.changing, bool(record.curve)) == (status, True, True)


def test_recording_can_be_turned_off_and_never_ends_a_run(cache_folder):
    write("print(train(model := named('Model'), sgd(model)))")
    assert sooner_run("train.py", SOONER_RECORD="0").returncode == 0
    assert not store.folder().exists()
    result = sooner_run("train.py", SOONER_CACHE_DIR=os.path.abspath("train.py"))
    assert (result.returncode, result.stderr.count("record cannot be written")) == (0, 1)


def test_the_second_run_is_advised_from_the_first(capsys):
    write(EPOCHS)
    words = ["--score", "score=(.*)", "--goal", "max", "train.py", "--epochs", "6"]
    safe = sooner_run(*words)
    assert 'level "fast"' in line("Next", safe)
    assert "Measured" not in safe.stderr
    fast = sooner_run("--level", "fast", *words)
    target, *_ = re.findall("score=(.*)", safe.stdout)[::-1]
    scores = [float(score) for score in re.findall("score=(.*)", fast.stdout)]
    epoch = 1 + next(i for i in range(6) if min(scores[i:]) >= float(target))
    assert f"final score of {float(target):.4g}" in line("Measured", fast)
    assert f"at update {10 * epoch}, after" in line("Measured", fast)
    assert main(["history", "train.py"]) == 0
    assert line("Measured", fast) in capsys.readouterr().out


def test_every_trial_of_a_sweep_gets_the_same_algorithm_and_one_summary():
    write("""
        for trial in range(10):
            torch.manual_seed(0)
            model = convolutional()
            print(classify(model, torch.optim.AdamW(model.parameters()), 3))
    """)
    result = sooner_run("--level", "fast", "train.py")
    losses = result.stdout.split()
    assert (len(losses), len(set(losses))) == (10, 1)
    assert "sooner boosted Sequential (10 models):" in result.stderr
    assert [result.stderr.count(text) for text in ("Gain:", "from here on")] == [1, 1]
    assert sum(n.copies for n in records()[0].networks if "muon" in n.changing) == 10


@pytest.mark.parametrize("keeps_optimizers", [False, True])
def test_a_sweep_that_resets_one_model_treats_its_trials_alike(keeps_optimizers):
    write(f"""
        model, kept = convolutional(), []
        first = {{name: value.clone() for name, value in model.state_dict().items()}}
        for trial in range(3):
            model.load_state_dict(first)
            optimizer = torch.optim.AdamW(model.parameters())
            kept += [optimizer] * {keeps_optimizers}
            print(classify(model, optimizer, 3))
    """)
    result = sooner_run("--level", "fast", "train.py")
    assert (len(set(result.stdout.split())), "applied  muon" in result.stderr) == (1, True)


def test_a_later_phase_with_a_new_optimizer_stays_boosted_and_keeps_its_algorithm():
    write("""
        from sooner.runtime.core import runtime_of
        model = convolutional()
        for phase in range(3):
            classify(model, torch.optim.AdamW(model.parameters(), 0.01), 5)
        print([method.name for method in runtime_of(model).methods if "safe" not in method.levels])
    """)
    assert sooner_run("--level", "fast", "train.py").stdout == "[]\n"


@pytest.mark.parametrize("level", ["safe", "fast"])
def test_a_dropped_model_is_freed_at_once(level):
    write("""
        import gc, weakref

        def trial(kind):
            model, head = convolutional() if kind == "images" else named("Body"), named("Head")
            weights = [*model.parameters(), *head.parameters()] if kind == "two" else []
            optimizer = torch.optim.AdamW(weights or model.parameters())
            own, hooked = weakref.ref(optimizer), []
            optimizer.register_step_post_hook(lambda seen, *_: hooked.append(seen is own()))
            if kind == "images":
                schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
                classify(model, optimizer, 20)
            else:
                train(model, optimizer, 20, lambda x: head(model(x)))
            assert hooked == [True] * 20
            weight = next(model.parameters())
            return list(map(weakref.ref, (model, weight, optimizer.state[weight]["exp_avg"])))

        gc.disable()
        for kind in ("one", "two", "images"):
            print(sum(reference() is not None for reference in trial(kind)))
    """)
    result = sooner_run("--level", level, "train.py")
    assert result.stdout.split() == ["0"] * 3, result.stderr
    assert sum(network.copies for network in records()[0].networks) == 3


def test_threads_keep_their_output_and_end_as_they_do_alone():
    write("""
        import threading
        models, losses = [convolutional() for _ in range(4)], [None] * 4
        ready = threading.Barrier(4 if sys.argv[1:] else 1)

        def fold(index):
            optimizer = torch.optim.AdamW(models[index].parameters())
            ready.wait()
            losses[index] = classify(models[index], optimizer, 6)
            sys.stdout.write("done\\n")

        threads = [threading.Thread(target=fold, args=[index]) for index in range(4)]
        for thread in threads:
            thread.start()
            sys.argv[1:] or thread.join()
        for thread in threads:
            thread.join()
        print(losses)
    """)
    alone, together = (sooner_run("--level", "fast", "train.py", *w) for w in ([], ["together"]))
    assert (together.stdout.count("done"), together.stdout) == (4, alone.stdout)
    assert "sooner boosted Sequential (4 models):" in together.stderr


def test_a_seeded_script_repeats_and_logs_little():
    write("""
        import logging
        logging.basicConfig(level=logging.INFO, stream=sys.stdout)
        model = convolutional()
        print(classify(model, torch.optim.AdamW(model.parameters(), 0.01), 45))
    """)
    first, second = (sooner_run("--report", "train.py") for _ in range(2))
    assert first.stdout == second.stdout
    assert 2 <= len(first.stdout.splitlines()) <= 3
    assert re.match(r"\d\.\d\d× for the whole script|none;", line("Gain", first))


def test_a_tiny_model_starts_plain_whatever_its_place_in_a_sweep():
    write("""
        for steps in (5, 256, 260, 5):
            model = named("Tiny", nn.Linear(2, 2))
            train(model, optimizer := torch.optim.Adam(model.parameters()), steps)
            print("forward" in vars(model))
    """)
    result = sooner_run("train.py")
    assert result.stdout.split() == ["False", "False", "True", "False"]
    networks = [(n.copies, n.updates, bool(n.applied)) for n in records()[0].networks]
    assert networks == [(1, 260, True), (3, 256, False)]
    for options in (["--report"], ["--level", "fast"]):
        assert sooner_run(*options, "train.py").stdout.split() == ["True"] * 4


def test_a_tiny_model_with_nothing_to_gain_stays_plain():
    write("""
        train(model := named("Tiny", nn.Linear(2, 2)), optimizer := sgd(model), 300)
        print("forward" in vars(model))
    """)
    result = sooner_run("train.py")
    assert (result.stdout, records()[0].updates) == ("False\n", 300)
    assert "stayed plain" in line("Gain", result)


def test_a_model_that_the_collector_frees_has_its_gain():
    write("""
        import gc
        model = convolutional()
        cycle = [model, torch.optim.AdamW(model.parameters())]
        classify(*cycle, 40)
        cycle.append(cycle)
        del model, cycle
        gc.collect()
    """)
    assert "so far" not in line("Gain", sooner_run("train.py"))


def test_networks_are_found_without_a_look_at_the_heap():
    write("""
        scans = ("gc.get_objects", "gc.get_referrers")
        sys.addaudithook(lambda event, _: event in scans and print(event))
        for trial in range(2):
            encoder, head = named("Encoder"), named("Head")
            train(None, sgd(encoder, head), call=lambda x: head(encoder(x)))
    """)
    result = sooner_run("train.py")
    assert result.stdout == ""
    assert "sooner boosted Encoder and Head (2 models):" in result.stderr


def test_a_loop_with_an_optimizer_class_of_its_own_is_boosted_and_recorded():
    write("""
        class Descent:
            def __init__(self, model):
                self.weights = list(model.parameters())
            def zero_grad(self):
                for weight in self.weights:
                    weight.grad = None
            def step(self):
                for weight in self.weights:
                    weight.data -= 0.1 * weight.grad

        print(train(model := named("Model"), Descent(model), 20))
    """)
    result = sooner_run("--level", "fast", "train.py")
    assert result.stdout == sooner_run("--level", "O0", "train.py").stdout != ""
    assert 'gets only the methods of level "safe"' in result.stderr
    assert "sooner boosted Model:" in result.stderr
    assert records()[0].curve[-1].loss == pytest.approx(float(result.stdout), rel=1e-4)


def test_a_tiny_model_of_another_framework_is_only_recorded():
    write("""
        import gc, weakref

        class Dense(nn.Module):
            def __init__(self):
                super().__init__()
                self.kernel = nn.Parameter(torch.ones(2, 2))
            def forward(self, x):
                return x @ self.kernel

        model = Dense()
        for _ in range(300):
            model(torch.randn(4, 2)).square().mean().backward()
            model.kernel.data -= 0.01 * model.kernel.grad
            model.kernel.grad = None
        is_boosted, kernel = "forward" in vars(model), weakref.ref(model.kernel)
        del model
        print(is_boosted, kernel())
    """)
    assert sooner_run("train.py").stdout == "False None\n"
    assert records()[0].updates >= 298


def test_a_loop_without_a_module_is_told_early():
    write("""
        weight = torch.ones(2, requires_grad=True)
        for step in range(8):
            weight.square().sum().backward()
            print(step, file=sys.stderr)
    """)
    lines = sooner_run("train.py").stderr.splitlines()
    assert lines[2].startswith("sooner: nothing is boosted, since the loop calls no torch module")
    assert len(lines) == 9


@pytest.mark.skipif(sys.platform == "win32", reason="needs sh")
def test_any_command_reaches_the_script_that_it_starts():
    write("import os, sys; print(sys.argv[1:], 'sooner.script.start' in sys.modules)", start="")
    Path("launch").write_text(f'#!/bin/sh\nshift\n"{sys.executable}" "$@"\nexit 3')
    Path("launch").chmod(0o700)
    command = [sys.executable, "-m", "sooner", "run", "launch", "now", "train.py", "$(a) b"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (3, "['$(a) b'] True\n")


@pytest.mark.parametrize("first", ["", "%load_ext sooner\n%sooner --level fast"])
def test_a_notebook_is_boosted(first):
    pytest.importorskip("nbformat")
    sources = [first, START, "model = named('Model'); optimizer = sgd(model)"]
    sources += ["train(model, optimizer, 4)", "train(model, optimizer, 5)"]
    cell = {"cell_type": "code", "execution_count": None, "metadata": {}, "outputs": []}
    cells = [cell | {"source": source} for source in sources]
    notebook = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    Path("train.ipynb").write_text(json.dumps(notebook))
    result = sooner_run("train.ipynb", IPYTHONDIR=os.getcwd())
    assert [(r.level, r.updates) for r in records()] == [("fast" if first else "safe", 9)]
    assert re.findall("(?m)^sooner.*", result.stderr) == ["sooner boosted Model:"]


def test_each_cell_that_trains_gets_its_summary():
    pytest.importorskip("IPython")
    write("""
        from IPython import InteractiveShell
        shell = InteractiveShell.instance(user_ns=dict(globals()))
        shell.run_cell("%load_ext sooner")
        shell.run_cell("model = named('First'); optimizer = sgd(model)")
        shell.run_cell("train(model, optimizer, 4)")
        shell.run_cell("train(model, optimizer, 5)")
        shell.run_cell("%unload_ext sooner")
        shell.run_cell("model = named('Second'); train(model, sgd(model))")
    """)
    result = sooner_run("train.py", IPYTHONDIR=os.getcwd())
    assert [record.updates for record in records() if record.networks] == [5, 4]
    assert re.findall("sooner boosted (.*):", result.stderr) == ["First", "First"]


def test_only_a_jobs_own_model_is_left_to_the_job():
    write("""
        from sooner import ft
        optimizer = sgd(model := named("InJob"))
        job = ft.Job(model, optimizer, torch.utils.data.DataLoader(torch.ones(4, 2)))
        model(torch.ones(2))
        train(other := named("Other"), sgd(other))
    """)
    result = sooner_run("train.py")
    assert "InJob is left as it is: a job" in result.stderr
    assert "sooner boosted Other:" in result.stderr
