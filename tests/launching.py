"""`sooner run` in a process that is forked with torch imported, which saves seconds for each."""

import atexit
import contextlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from support import SLOW_IMPORTS

START = """
import sys, torch
from torch import nn
torch.manual_seed(0)

def train(model, optimizer, steps=3, call=None):
    for _ in range(steps):
        loss = (call or model)(torch.randn(4, 2)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()

def sgd(*models):
    return torch.optim.SGD([p for model in models for p in model.parameters()], 0.1)

def named(name, *layers):
    "With a layer that keeps it from counting as tiny."
    return type(name, (nn.Sequential,), {})(*layers or [nn.Linear(2, 2), nn.RMSNorm(2)])

def convolutional():
    def block(inputs):
        return nn.Conv2d(inputs, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(*block(3), *block(8), *block(8), *head)

def classify(model, optimizer, steps):
    for _ in range(steps):
        loss = nn.functional.cross_entropy(model(IMAGES), torch.arange(16) % 4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()

IMAGES = torch.randn(16, 3, 8, 8)
"""


def write(body, name="train.py", start=START):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(start + textwrap.dedent(body))


def _become(program, command, environment):
    """In place of `os.execve`."""
    from sooner.script.start import start

    os.environ.update(environment)
    sys.argv = command[1:]
    start()
    try:
        if sys.argv[0] == "-m":
            del sys.argv[0]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
    except Exception as error:
        sys.last_value = error
        raise
    sys.exit(0)


def _child(words, folder, environment, streams):
    import torch

    from sooner.cli import main

    torch.set_num_threads(1)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in enumerate(("out", "err"), 1):
        os.dup2(os.open(Path(streams, name), os.O_WRONLY | os.O_CREAT), descriptor)
    os.execve, sys.orig_argv = _become, []
    atexit._clear()
    try:
        sys.exit(main(["run", *words]))
    finally:
        with contextlib.suppress(SystemExit):
            atexit._run_exitfuncs()


def sooner_run(*words, **variables):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    with tempfile.TemporaryDirectory() as streams:
        arguments = (words, os.getcwd(), os.environ | variables, streams)
        (process := context.Process(target=_child, args=arguments)).start()
        process.join(120)
        process.kill()
        output = [Path(streams, name).read_text("utf-8") for name in ("out", "err")]
    return subprocess.CompletedProcess(words, process.exitcode, *output)
