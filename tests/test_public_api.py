"""What is exported stays: programs that were written against it must keep working."""

import importlib
import inspect
import json
import logging
from pathlib import Path

from contract import batch
from networks import small_resnet
from support import pinned, sgd

import sooner
from benchmarks.peers import import_peer
from sooner.cli import main

SNAPSHOT = Path(__file__).parent / "samples" / "public-api.json"
MODULES = ("", ".compat", ".ft", ".functional", ".integrations", ".methods")


def _parameters(function):
    return [
        str(p.replace(annotation=p.empty)) + " (keyword)" * (p.kind == p.KEYWORD_ONLY)
        for p in inspect.signature(function).parameters.values()
    ]


def _members(kind):
    """Inherited ones too, since torch copies `step` into a class when it first builds one."""
    names = {key for base in kind.__mro__ if _is_ours(base) for key in vars(base)}
    members = {key: inspect.getattr_static(kind, key) for key in names if not key.startswith("_")}
    return {
        key: _parameters(member) if inspect.isfunction(member) else []
        for key, member in members.items()
        if not inspect.isfunction(member) or _is_ours(member)
    }


def _is_ours(item):
    return item.__module__.startswith("sooner")


def public_api():
    """To record an addition: python tests/test_public_api.py"""
    import_peer("torchvision")  # or Lightning, which imports it, could fail
    api = {}
    for module in (importlib.import_module(f"sooner{name}") for name in MODULES):
        for name in set(module.__all__) - {"Method"}:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            api[path] = _parameters(item.__init__ if inspect.isclass(item) else item)
            # The events of a method are provisional.
            if inspect.isclass(item) and module.__name__ != "sooner.methods":
                api |= {f"{path}.{key}": entry for key, entry in _members(item).items()}
    return dict(sorted(api.items()))


def test_the_public_api_is_as_recorded():
    assert public_api() == json.loads(SNAPSHOT.read_text())
    model = small_resnet()
    sooner.compat.FreezeOpt(sooner.compat.LARS(sgd(model), model=model))
    assert public_api() == json.loads(SNAPSHOT.read_text())


def test_the_report_comes_as_a_dict_a_page_and_a_log(caplog):
    model = small_resnet()
    run = sooner.boost(model, sgd(model), config=pinned(channels_last=True))
    with caplog.at_level(logging.DEBUG, "sooner"):
        model(batch(0)[0])
    assert [r.message for r in caplog.records if r.levelname == "INFO"] == ["applied channels_last"]
    assert "skipped compile: pinned in the config" in caplog.messages
    assert json.loads(json.dumps(run.as_dict()))["methods"]["channels_last"]["status"] == "applied"
    assert "level &#x27;safe&#x27;" in run._repr_html_()


def test_the_schema_has_every_section_and_allows_comments(capsys):
    assert main(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    assert {"//", "recipe", "grad_freeze", "muon"} <= schema["properties"].keys()
    assert schema["$defs"]["FreezeSection"]["properties"]["freeze_p"]["maximum"] == 1


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in public_api().items())
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
