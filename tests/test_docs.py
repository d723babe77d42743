"""The manual's examples run, and its links lead somewhere."""

import doctest
import importlib
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import yaml
from contract import batch
from networks import small_resnet
from support import sgd

import sooner
from benchmarks.peers import import_peer
from sooner.cli import main, make_parser

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=page.name)
        for page in PAGES
        for block in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    ]


@pytest.mark.parametrize("code", blocks("python") + blocks("diff"))
@pytest.mark.usefixtures("transformers")
def test_python_examples_run(code, capsys):
    model = small_resnet()
    optimizer = sgd(model)
    names = {
        "sooner": sooner,
        "torch": torch,
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "criterion": torch.nn.CrossEntropyLoss(),
        "loader": [batch(index) for index in range(5)],
        "steps": 5,
        "config": {},
    }
    exec(re.sub(r"(?m)^[+ ]", "", code) if code.startswith(("+", " ")) else code, names)
    if "ft.launch" in code:
        assert "20 steps, 0 recoveries" in capsys.readouterr().err
    else:
        assert isinstance(names["run"], sooner.Run)
        assert names["run"].updates > 0 or "loader" not in code


def commands():
    lines = (line for block in blocks("sh") for line in block.values[0].splitlines())
    return [shlex.split(line)[1:] for line in lines if line.startswith("sooner ")]


@pytest.mark.parametrize("words", commands(), ids=" ".join)
def test_commands_run(words, tmp_path, monkeypatch, capsys):
    """On the example's task, and cut short by a later flag. test_run.py runs scripts."""
    arguments = make_parser().parse_args(words)
    is_script = arguments.command == "explain" and ":" not in words[1]
    if arguments.command in ("run", "history") or is_script or getattr(arguments, "score", None):
        assert all((ROOT / word).exists() for word in words if word.startswith("examples/"))
        return
    monkeypatch.chdir(tmp_path)
    command, _, *flags = words
    flags += ["--steps", "4", "--budget", "9s"] if command == "compare" else []
    assert main([command, f"{ROOT}/examples/task.py:task", *flags]) == 0
    assert ("Report:" if command == "compare" else "A plain step") in capsys.readouterr().out


@pytest.mark.parametrize("text", blocks("yaml"))
def test_config_examples_load(text):
    model = small_resnet()
    assert sooner.boost(model, sgd(model), config=yaml.safe_load(text)).applied


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8")):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
            assert anchor in [
                re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings
            ], target


_USES_THE_NEW_METHOD = """
import contract, pytest, sooner
from sooner.errors import ConfigError
from support import sgd

def boost(level, **options):
    model = contract.Hybrid()
    return sooner.boost(model, sgd(model), level, total_steps=9, **options)

assert "clip_value" in boost("fast").applied
assert "clip_value" not in boost("safe").applied + boost("fast", skip=["clip_value"]).applied
assert "clipped to 0.5" in boost("O0", config={"clip_value": {"limit": 0.5}}).report()
with pytest.raises(ConfigError, match="clip_value.limit"):
    boost("O0", config={"clip_value": {"limit": -1}})
assert contract.Loop("clip_value").train(range(2)).run.applied == ["clip_value"]
"""


def test_a_method_takes_one_file_and_one_line(tmp_path):
    source, line = (textwrap.dedent(block.values[0]) for block in blocks("py"))
    methods = shutil.copytree(Path(sooner.__file__).parent, tmp_path / "sooner") / "methods"
    (methods / "fewer_steps" / "clip_value.py").write_text(source)
    imports, mark, rest = (methods / "__init__.py").read_text().partition("\n_CLASSES")
    (methods / "__init__.py").write_text(imports + line + mark + rest)
    paths = os.pathsep.join(map(str, (tmp_path, ROOT / "tests", ROOT)))
    command = [sys.executable, "-c", _USES_THE_NEW_METHOD]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, check=True)


def test_docstring_examples():
    import_peer("torchvision")  # or the integrations, which import it, could fail
    names = [module.name for module in pkgutil.walk_packages(sooner.__path__, "sooner.")]
    modules = [importlib.import_module(name) for name in names if name != "sooner.__main__"]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 10
