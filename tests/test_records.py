"""The stored records, `sooner history`, and the advice that follows from them."""

import json
import time
from dataclasses import replace
from pathlib import Path

import pytest

from sooner.cli import main
from sooner.comparing.remembered import remembered
from sooner.records import store
from sooner.records.advice import advise
from sooner.records.command import describe, hashed, script_named
from sooner.records.record import Network, Point, Record, Score
from sooner.script.outcomes import Handover

SAMPLE = Path(__file__).parent / "samples" / "record-v1.json"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(level, epochs=10, worth=1.0, pace=0.01, *, decays=False, name="train.py", **changes):
    """An epoch has 100 updates, each of which teaches `worth` plain ones."""
    marks = range(100, 100 * epochs + 1, 100)
    changing = ["muon"] * (level == "fast")
    record = Record(
        *(script_named(name), ["--epochs", str(epochs), "--lr", "0.1"], level, time.time()),
        status="finished",
        goal="max",
        updates=marks[-1],
        seconds=pace * marks[-1],
        score=worth * marks[-1],
        networks=[Network("Net", 1, 10, marks[-1], changing, changing)],
        curve=[Point(u, pace * u, 1 / (worth * u), 1 - decays * u / marks[-1]) for u in marks],
        scores=[Score(u, pace * u, worth * u) for u in marks],
    )
    return replace(record, **changes)


def stored(record):
    store.write_privately(path := store.new_path(record.script), record.as_json())
    return path


def test_the_first_format_keeps_opening():
    record = Record.from_json(SAMPLE.read_bytes())
    assert json.loads(record.as_json()) == json.loads(SAMPLE.read_bytes())
    assert (record.level, record.changing, record.status) == ("fast", ["muon"], "finished")


def test_the_advice_names_the_update_the_second_and_the_argument():
    advice = advise(run("fast", worth=2), [run("safe")])
    assert advice.finding == (
        '"fast" passed the "safe" run\'s final score of 1000 (1,000 updates, 10 s) at update 500, '
        "after 5.0 s"
    )
    assert advice.remedy.startswith('use "fast" with 500 updates, as --epochs 5 (50%')
    assert advise(run("safe"), [run("fast", worth=2)]) == advice


def test_without_a_score_the_training_loss_is_named_as_such():
    advice = advise(run("fast", worth=2, scores=[]), [run("safe", scores=[])])
    assert "final training loss of 0.001" in advice.finding
    assert (advice.updates, "pass --score" in advice.remedy) == (500, True)


@pytest.mark.parametrize(("worth", "updates"), [(10, 1100), (2, 5100), (1.25, 8000)])
def test_a_schedule_gets_a_margin_that_shrinks_with_its_decay(worth, updates):
    fast = run("fast", 100, worth=worth, decays=True)
    assert advise(fast, [run("safe", 100)]).updates == updates


def test_the_length_lies_between_two_scores_where_the_script_has_no_unit():
    fast, safe = run("fast", worth=1.6, arguments=[]), run("safe", arguments=[])
    advice = advise(fast, [safe])
    assert (advice.updates, "at update 700" in advice.finding) == (625, True)


def test_one_lucky_score_does_not_count():
    (fast := run("fast", worth=1.25)).scores[1].value = 5000
    assert advise(fast, [run("safe")]).updates == 800


def test_a_length_that_fell_short_is_not_advised_again():
    earlier = [run("fast", worth=2, decays=True), run("safe")]
    advice = advise(run("fast", 5, worth=1.9), earlier)
    assert "ended at 950, short of" in advice.finding
    assert advice.updates == 700


@pytest.mark.parametrize("fast", [{"worth": 0.9}, {"worth": 1.3, "pace": 0.015}])
def test_fast_is_advised_against_where_it_saves_no_time(fast):
    advice = advise(run("fast", **fast), [run("safe")])
    assert (advice.updates, advice.remedy.endswith('"safe"')) == (None, True)


def test_a_length_that_rounds_up_to_the_usual_one_is_no_saving():
    assert advise(run("fast", 1, worth=1.5), [run("safe", 2)]).updates is None


@pytest.mark.parametrize(
    "change",
    [
        {"status": "unfinished"},
        {"is_resumed": True},
        {"arguments": ["--epochs", "10", "--lr", "0.2"]},
        {"networks": [Network("Net", 1, 20, 1000)]},
        {"networks": [Network("Net", 10, 10, 100)]},
    ],
)
def test_a_run_of_another_task_gives_no_advice(change):
    assert advise(run("fast", worth=2), [run("safe", **change)]) is None


@pytest.mark.parametrize(
    "words",
    [
        ["--password", "987654"],
        ["--api-key=987654"],
        ["-p987654"],
        ["wandb.key=987654"],
        ["https://me:987654@host/data"],
        ["--id", "9876543210987654"],
        ["--token", "--abc987654"],
    ],
)
def test_what_may_be_a_secret_is_hashed(words):
    kept = describe(["train.py", *words, "--lr", "1e-3", "epochs=3"], b"key").arguments
    assert "987654" not in " ".join(kept)
    assert kept[-3:] == ["--lr", "1e-3", "epochs=3"]
    assert kept != describe(["train.py", *words, "--lr", "1e-3", "epochs=3"], b"other").arguments


def test_a_script_has_one_history_however_it_is_started():
    Path("train.py").touch()
    starts = (["train.py"], ["python3", "-u", "./train.py"], ["accelerate", "launch", "train.py"])
    assert {describe(words, b"").script for words in starts} == {str(Path("train.py").resolve())}


def test_the_folder_keeps_the_newest(monkeypatch):
    monkeypatch.setattr(store, "MOST_RECORDS", 3)
    for epochs in range(1, 6):
        stored(run("safe", epochs))
    assert [record.updates for record in store.newest(None, pytest.fail)] == [500, 400, 300]


def test_history_shows_a_scripts_runs_and_passes_over_damaged_ones(capsys):
    stored(run("safe"))
    stored(run("safe", name="other.py"))
    whole = run("safe").as_json()
    damages = ["", whole[:-9], "[]", whole.replace('"updates": 1000', '"updates": "many"')]
    damages += [whole.replace('"version": 1', '"version": 2'), whole.replace("10.0", "NaN")]
    for text in damages:
        stored(run("safe")).write_text(text)
    stored(run("fast", worth=2))
    assert main(["history", "train.py", "--plot", "curves.png"]) == 0
    output = capsys.readouterr()
    safe, fast = (row.split()[3:] for row in output.out.splitlines()[1:3])
    assert safe == ["train.py", "safe", "1,000", "10", "s", "0.001", "1000", "nothing"]
    assert fast == ["train.py", "fast", "1,000", "10", "s", "0.0005", "2000", "muon"]
    assert all(text in output.out for text in ("Score against time", "at update 500"))
    assert output.err.count("is passed over") == len(damages)
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_names_stay_text_in_the_terminal_and_the_plot(capsys):
    stored(run("$\\bad{$<b>\x1b[2J", name="a\x1b[2J\n.py"))
    assert main(["history", "--plot", "curves.svg"]) == 0
    assert "\x1b" not in capsys.readouterr().out
    assert not any(text in Path("curves.svg").read_text() for text in ("\x1b", "<b>$"))


def test_wrong_input_gets_one_sentence(capsys, monkeypatch):
    assert main(["history", "absent.py"]) == 2
    assert "No run of 'absent.py'" in capsys.readouterr().err
    monkeypatch.setenv("SOONER_RECORD", "maybe")
    monkeypatch.delattr("os.execve")
    assert main(["run", "-m", "json"]) == 2
    assert "SOONER_RECORD is 'maybe'" in capsys.readouterr().err
    Path("train.py").touch()
    with pytest.raises(SystemExit):
        main(["run", "--json", "train.py", "-m", "json"])
    assert "would be overwritten" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change", [{}, {"source": "b"}, {"machine": "b"}, {"status": "unfinished"}, {"options": "b"}]
)
def test_a_comparison_reuses_only_the_same_run(change):
    Path("train.py").touch()
    same = {"pattern": hashed(store.hashing_key(), "acc=(.*)"), "source": "a", "machine": "a"}
    stored(record := run("fast", **same | change))
    words, now = ["python", "train.py", *record.arguments], Handover([], [], 0, [], "a", "a")
    assert remembered(words, {"level": "fast"}, "acc=(.*)", now) == (None if change else record)
    assert remembered(words, {"level": "safe"}, "acc=(.*)", now) is None
