"""`sooner run` and `sooner compare` on unedited scripts, in real processes."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from launching import sooner_run, write
from torch import nn

import sooner
from sooner.cli import main
from sooner.comparing import scripts
from sooner.errors import ConfigError
from sooner.records import scores
from sooner.script.models import Networks, model_around, note_new_modules
from sooner.script.settings import NO_TRAINING

SOONER = [sys.executable, "-m", "sooner"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def call(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, timeout=200, **options)


@pytest.mark.parametrize("target", [["tools/show.py"], ["-m", "tools.show"]], ids=" ".join)
def test_the_script_sees_what_it_sees_under_python(target, folder):
    body = """
        import builtins, signal, sys
        print(sys.argv, sys.path[0], __name__, __file__, __package__, input(), builtins.own_site)
        print("torch" in sys.modules, signal.getsignal(signal.SIGTERM), sorted(globals()))
        sys.exit(7)
    """
    write(body, "tools/show.py", start="")
    write("import builtins; builtins.own_site = 1", "site/sitecustomize.py", start="")
    path = os.pathsep.join([str(folder / "site"), os.environ.get("PYTHONPATH", "")])
    words = [*target, "--level", "a b; $HOME", "-h", "--", "-m", "--re"]
    options = {"input": "typed", "env": {**os.environ, "PYTHONPATH": path}}
    plain, ours = call(sys.executable, *words, **options), call(*SOONER, "run", *words, **options)
    assert (ours.returncode, ours.stdout) == (7, plain.stdout)
    assert ours.stderr == f"sooner: {NO_TRAINING}, so nothing was boosted.\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "The script 'absent.py' does not exist"),
        (["--goal", "max", "-m", "json"], "--goal needs a score"),
        (["--score", "(", "-m", "json"], "no regular expression"),
        (["-m", "absent.train"], "no module 'absent.train'"),
        (["--config", "absent.json", "-m", "json"], "'absent.json' does not exist"),
        ([], "Name the script"),
    ],
)
def test_bad_input_gets_one_sentence(words, message, capsys, monkeypatch):
    monkeypatch.delattr(os, "execve")  # or a mistake here would replace pytest
    assert main(["run", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_signal_reaches_the_script():
    body = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
        print("ready", flush=True)
        time.sleep(60)
    """
    write(body, start="")
    with subprocess.Popen([*SOONER, "run", "train.py"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(30) == 5


def test_each_trained_model_is_boosted_and_its_errors_look_as_under_python():
    write("""
        import copy, gc, weakref

        class Agent(nn.Module):
            def __init__(self):
                super().__init__()
                self.actor, self.critic = nn.Linear(2, 2), nn.Linear(2, 1)
            def act(self, x):
                return self.actor(x) + self.critic(x)

        def dropped():
            model = named("Dropped")
            train(model, sgd(model))
            return weakref.ref(model)

        teacher, student = named("Teacher").requires_grad_(False), named("Student")
        print(train(student, sgd(student), 5, lambda x: student(x) - teacher(x)))
        average, agent = copy.deepcopy(student), Agent()
        print(train(agent, sgd(agent), 6, agent.act))
        encoder, decoder = named("Encoder"), named("Decoder")
        print(train(None, sgd(encoder, decoder), 7, lambda x: decoder(encoder(x))))
        reference = dropped()
        gc.collect()
        print(reference(), "forward" in vars(teacher), "forward" in vars(average))
        torch.save([agent, agent.state_dict()], "saved.pt")
        train(last := named("Last"), until_the_end := sgd(last), 2)
        print(b"sooner" in open("saved.pt", "rb").read(), torch.rand(()))
        for mistake in ([torch.ones(4, 3)], [1, 2]):
            try:
                student(*mistake)
            except Exception:
                sys.excepthook(*sys.exc_info())
    """)
    plain, ours = call(sys.executable, "train.py"), call(*SOONER, "run", "train.py")
    assert (ours.returncode, ours.stdout) == (0, plain.stdout), ours.stderr
    assert plain.stderr.count("Traceback") == 2
    lines = ours.stderr.removeprefix(plain.stderr).splitlines()
    headings = [line for line in lines if not line.startswith(" ")]
    assert headings == ["sooner boosted Encoder and Decoder, Agent, Student, 2 more:"]


def test_a_crash_ends_as_under_python():
    write("raise KeyError('mine')", start="")
    plain, ours = call(sys.executable, "train.py"), call(*SOONER, "run", "train.py")
    assert (ours.returncode, ours.stderr) == (1, plain.stderr)


def test_what_cannot_or_need_not_be_boosted_trains_as_it_is():
    write("""
        import sooner
        own = named("Own")
        run = sooner.boost(own, optimizer := sgd(own), example=torch.ones(4, 2))
        train(own, optimizer)
        parallel = nn.DataParallel(named("Inner"))
        vars(parallel).update(device_ids=[0, 1], forward=parallel.module)
        train(parallel, sgd(parallel))
        whole = torch.compile(named("Whole"), fullgraph=True, backend="eager")
        train(whole, sgd(whole))
        print(run.updates)
    """)
    ours = sooner_run("train.py")
    assert (ours.returncode, ours.stdout) == (0, "3\n"), ours.stderr
    own, parallel, whole = ours.stderr.splitlines()
    assert own == "sooner: Own is left as it is: the script calls boost itself."
    assert "A DataParallel cannot be boosted" in parallel
    assert "fullgraph=True" in whole


def test_a_wrong_method_name_ends_the_script_before_it_trains():
    write("model = named('Model'); print(train(model, sgd(model)))")
    ours = sooner_run("--skip", "bfloat", "train.py")
    assert (ours.returncode, ours.stdout, len(ours.stderr.splitlines())) == (2, "", 1)
    assert "Did you mean 'bfloat16'" in ours.stderr


def test_the_loader_is_found_and_spawned_workers_start():
    write("""
        import time
        from torch.utils.data import DataLoader

        class Slow:
            def __len__(self):
                return 150
            def __getitem__(self, index):
                time.sleep(0.01)
                return torch.full([2], float(index))

        if __name__ == "__main__":
            model, order = nn.Linear(2, 2), []
            optimizer = torch.optim.SGD(model.parameters(), 0)
            for x in DataLoader(Slow(), 2, shuffle=True):
                time.sleep(0.02)
                model(x).sum().backward()
                optimizer.step()
                order += x[:, 0].tolist()
            spawned = DataLoader(Slow(), 75, num_workers=1, multiprocessing_context="spawn")
            print(sorted(order) == torch.cat(list(spawned))[:, 0].tolist())
            from sooner.runtime.core import runtime_of
            print(runtime_of(model).budget.total_steps)
            torch.save([model, optimizer.state_dict()], "saved.pt")
    """)
    ours = call(*SOONER, "run", "--level", "fast", "--epochs", "2", "train.py")
    assert ours.stdout == "True\n150\n", ours.stderr
    needed = torch.serialization.get_unsafe_globals_in_checkpoint("saved.pt")
    assert {name.partition(".")[0] for name in needed} == {"torch"}
    assert "set num_workers=" in ours.stderr


def test_under_torchrun_one_rank_speaks():
    write("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(named("Model"))
        torch.manual_seed(dist.get_rank())
        train(model, sgd(model), 12)
        sys.stdout.write(f"sum={model.module[0].weight.sum().item()}\\n")
        dist.destroy_process_group()
    """)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr=127.0.0.1"]
    ours = call(
        *launch, "-m", "sooner", "run", "train.py", env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    )
    first, second = re.findall(r"sum=(\S+)", ours.stdout)
    assert (ours.returncode, first, ours.stderr.count("sooner boosted Model:")) == (0, second, 1)


def test_trainers_get_their_callback_and_tell_the_length():
    write("""
        from benchmarks.peers import import_peer
        transformers = import_peer("transformers")
        import lightning
        from sooner.runtime.core import runtime_of

        class Regression(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(2, 1)
            def forward(self, x):
                return {"loss": self.layer(x).square().mean()}

        class Lit(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Regression()
            def training_step(self, batch):
                return self.net(**batch)
            def configure_optimizers(self):
                return sgd(self)

        data = [{"x": torch.randn(2)} for _ in range(16)]
        arguments = transformers.TrainingArguments("out", num_train_epochs=2, report_to=[])
        transformers.Trainer(first := Regression(), arguments, train_dataset=data).train()
        trainer = lightning.Trainer(max_epochs=3, logger=False)
        trainer.fit(second := Lit(), torch.utils.data.DataLoader(data, 4))
        import pytorch_lightning as old
        Old = type("Old", (old.LightningModule,), {
            "training_step": Lit.training_step, "configure_optimizers": Lit.configure_optimizers
        })
        third, logger = Old(), old.loggers.CSVLogger("logs")
        third.net = Regression()
        old.Trainer(max_epochs=8, logger=logger).fit(third, torch.utils.data.DataLoader(data, 16))
        print(open(logger.log_dir + "/metrics.csv").read())
        print("lengths", [runtime_of(m).budget.total_steps for m in (first, second.net, third.net)])
    """)
    ours = sooner_run("train.py")
    assert "lengths [4, 12, 8]" in ours.stdout, ours.stderr
    assert "sooner/" in ours.stdout
    assert "sooner boosted Lit, Regression (2 models):" in ours.stderr


def test_the_model_is_the_called_module_or_the_smallest_with_all_weights():
    note_new_modules()
    head, body = nn.Linear(2, 2), nn.Linear(2, 2)
    both = {*head.parameters(), *body.parameters()}
    found = model_around(head, both)
    assert (type(found), set(found)) == (Networks, {head, body})
    del found
    agent = nn.ModuleDict({"head": head, "body": body})
    with_teacher = nn.Sequential(agent, nn.Linear(2, 2))
    assert model_around(head, {*both, nn.Parameter(torch.ones(1))}) is agent
    assert model_around(with_teacher, both) is with_teacher


# It stands in for a script under sooner's hooks, so that a whole comparison takes a few seconds.
QUICK = """
import json, os, sys
settings = json.loads(os.environ["SOONER_RUN"])
recipe, epochs = settings["options"]["config"]["recipe"], int(sys.argv[1])
updates, worth = 7 * epochs - 2, 4 if recipe["level"] == "fast" else 1
assert recipe["level"] == "O0" or recipe["total_steps"] == updates
assert sys.argv[2:] == ["$(touch x) {other}"]
print("loss=9\\rloss=\\x1b[1m%r." % (epochs * worth) ** -0.5, file=sys.stderr)
record = {"outcomes": [{"name": "", "updates": updates}], "notes": [], "seconds": epochs}
json.dump({**record, "files": []}, open(settings["folder"] + "/1.json", "w"))
"""


def comparing(*command, score="loss=(.*)"):
    return ["compare", "--steps", "20", "--goal", "min", "--score", score, "--", *command]


def test_a_script_is_compared_in_its_own_unit_and_resumes(capsys, monkeypatch):
    write(QUICK, start="")
    command = comparing(sys.executable, "-S", "train.py", "{steps}", "$(touch x) {other}")
    assert main(command) == 0
    result = sooner.Comparison.load("sooner-compare/comparison.json")
    assert result.verdict.endswith("run 5 steps instead of 20.")
    assert [arm.name for arm in result.arms] == ["plain", "safe", "fast", "equal time"]
    assert json.loads(Path("sooner-compare/best.json").read_text())["recipe"]["total_steps"] == 33
    monkeypatch.setattr(scripts, "_execute", None)
    assert main(command) == 0
    assert sooner.Comparison.load("sooner-compare/comparison.json") == result


def test_o1_runs_on_request_and_goes_on_where_it_is_stored():
    write(QUICK, start="")
    command = comparing(sys.executable, "-S", "train.py", "{steps}", "$(touch x) {other}")
    for words in (["compare", "--recipe", "O1", *command[1:]], command):
        assert main(words) == 0
        result = sooner.Comparison.load("sooner-compare/comparison.json")
        assert "O1" in [arm.name for arm in result.arms]


def test_a_real_scripts_updates_score_and_seed_are_read():
    write("""
        train(model := named("Model"), sgd(model), 3 * int(sys.argv[1]))
        print("seed", torch.initial_seed())
    """)
    script = scripts.Script([sys.executable, "train.py", "{steps}"], "seed (.*)", 1)
    script.update_counts["1"] = 3
    answer = script.measure({"level": "safe"}, 4, 5, None)
    assert script.updates_in(10) == 30
    assert answer["score"] == 5
    assert list(answer["sources"]) == [str(Path("train.py").absolute())]


@pytest.mark.parametrize(
    ("command", "score", "message"),
    [
        (["train.py", "20"], "loss=(.*)", "The command has no {steps}"),
        (["absent.py", "{steps}"], "loss=(.*)", "'absent.py' does not exist"),
        (["-c", "print({steps})"], "(.)", "{steps} at 2, the script trained no torch"),
        (["-S", "train.py", "{steps}", "$(touch x) {other}"], "acc=(.*)", "matches nothing"),
        (["-S", "train.py", "{steps}", "$(touch x) {other}"], "(loss)", "'loss', which is no num"),
        (["train.py", "{steps}"], "loss=(", "no regular expression"),
    ],
)
def test_a_wrong_command_gets_one_sentence(command, score, message, capsys):
    write(QUICK, start="")
    assert main(comparing(sys.executable, *command, score=score)) == 2
    (line,) = [x for x in capsys.readouterr().err.splitlines() if not x.startswith("run 1:")]
    assert message in line


def test_scores_as_scripts_print_them():
    pattern = scores.compiled(r"acc: (\S+)")
    assert scores.score_in("acc: 1\r\nacc: 9.5e1%\r\n", pattern) == 95
    with pytest.raises(scores.NoScore, match="'nan'"):
        scores.score_in("acc: 1\nacc: nan", pattern)
    with pytest.raises(ConfigError, match="2 groups"):
        scores.compiled("(a)(b)")


def is_alive(process):
    stat = Path(f"/proc/{process}/stat")
    return stat.exists() and stat.read_text().rpartition(") ")[2][0] != "Z"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ctrl_c_ends_the_scripts_processes_and_keeps_finished_runs():
    hang = """
        import subprocess, time
        if recipe["level"] == "fast":
            child = subprocess.Popen(["sleep", "100"])
            open("ids.partial", "w").write(f"{os.getpid()} {child.pid}")
            os.rename("ids.partial", "ids")
            time.sleep(100)
    """
    write(hang, start=QUICK)
    words = comparing(sys.executable, "-S", "train.py", "{steps}", "$(touch x) {other}")
    with subprocess.Popen(
        [*SOONER, *words], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while not Path("ids").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    time.sleep(0.2)
    assert not any(map(is_alive, Path("ids").read_text().split()))
    assert len(sooner.Comparison.load("sooner-compare/comparison.json").runs) == 2
