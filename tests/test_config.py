import codecs
import json

import pytest
from networks import small_resnet
from support import assert_same, manual, sgd, weights_of

import sooner
from sooner import methods
from sooner.config.resolve import resolve
from sooner.errors import ConfigError, SoonerWarning

FILES = {
    "json": '{"//": "größe",\n"//": "twice",\n"grad_freeze": {"//": 1,\n"freeze_p": 1e-3}}\n',
    "yaml": "# größe\n//: a note\ngrad_freeze:\n  freeze_p: 1e-3\n  total_steps: 1e5\nless_bn:",
    "toml": '# größe\n[grad_freeze]\n"//" = "a comment"\nfreeze_p = 1e-3\n',
}


@pytest.mark.parametrize("suffix", FILES)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_save_them(tmp_path, suffix, newline, encoding):
    path = tmp_path / f"boost.{suffix.upper() if newline == chr(13) else suffix}"
    path.write_bytes(FILES[suffix].replace("\n", newline).encode(encoding))
    for source in (path, str(path)):
        assert resolve("O1", source).config.grad_freeze.freeze_p == 0.001


@pytest.mark.parametrize("suffix", FILES)
def test_an_empty_file_is_an_empty_config(tmp_path, suffix):
    (path := tmp_path / f"boost.{suffix}").write_bytes(codecs.BOM_UTF8 + b"\n")
    with pytest.warns(SoonerWarning, match="holds no setting"):
        assert resolve("O1", path) == resolve("O1", None)


def _bomb(reference):
    lines = [f"a{i}: &a{i} {reference.format(*[f'*a{i - 1}'] * 9)}" for i in range(1, 12)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{\n"boost": {\n"mode": "auto",\n}}', "syntax error on line [34]"),
        ("a.yaml", "boost:\n  mode: auto\n less_bn: true\n", "syntax error on line 3"),
        ("a.toml", "[boost]\n\nmode = auto\n", "syntax error on line 3"),
        ("a.json", '{"boost": {"mode": "{",\n\n"mode": "auto"}}', "duplicate key 'mode' on line 3"),
        ("a.yaml", "boost:\n  mode: auto\n  mode: auto\n", "duplicate key 'mode' on line 3"),
        ("a.toml", "[boost]\nmode = 'auto'\nmode = 'auto'\n", "duplicate key 'mode' on line 3"),
        ("a.toml", "[boost]\n\n[boost]", "duplicate key 'boost' on line 3"),
        ("a.json", json.dumps({"//": "x" * 1_100_000}), "1 MB"),
        ("a.json", '{"//":' * 21 + "1" + "}" * 21, "20 levels"),
        ("a.json", "[" * 100_000, "20 levels"),
        ("a.yaml", "a: " + "[" * 2000, "20 levels"),
        ("a.yaml", "a: &loop [*loop]", "20 levels"),
        ("a.yaml", _bomb("[" + "{}, " * 9 + "]"), "10,000 keys"),
        ("a.yaml", f"a: &a !!binary {'QUJD' * 9000}\nb: [{'*a,' * 99}]", "1 MB"),
        ("a.yaml", f"a: [{'1,' * 400_000}]", "10,000 keys"),
        ("a.yaml", f"a: &a {dict.fromkeys(range(999))}\nb: [{'{<<: *a},' * 999}]", "10,000 keys"),
        ("a.toml", "a." * 10_000 + "b = 1", "20 levels"),
        ("a.toml", "[" + "'a' . " * 10_000 + "b]", "20 levels"),
        ("a.toml", "".join(f"k{i}{'.a' * 15} = 1\n" for i in range(999)), "10,000 keys"),
        ("a.toml", f"a = '{'.' * 30}' # {'.' * 30}\nb = [{'0.5, ' * 30}]", "Unknown config key"),
        ("a.yaml", "recipe: !!bool foo", "'foo' on line 1 is not a valid bool"),
        ("a.yaml", "recipe: !!timestamp foo", "not a valid timestamp"),
        ("a.yaml", "recipe: !!int ''", "not a valid int"),
        ("a.yaml", "a: 1" + ":1" * 9999, "line 1 is too large"),
        ("a.yaml", "a: " + "9" * 99_999, "line 1 is too large"),
        ("a.json", '{"a": %s}' % ("9" * 5000), "number is too large"),
        ("a.toml", "muon.rate = 0x" + "f" * 5000, "'muon.rate' is too large"),
        ("a.json", '{"muon": {"rate": 1e300}}', "'muon.rate' is too large.*3.4e"),
        ("a.yaml", _bomb("{{<<: [" + "{}, " * 9 + "]}}"), "Unknown config key 'a0'"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "line 1"),
        ("a.toml", "[muon]\nrate =\xa00.1", r"line 2, at 'rate =\\xa00.1'"),
        ("a.json", "[1]", "must hold sections"),
        ("a.yaml", "boost_mode: O1\n---\nboost_mode: help", "2 YAML documents.*`boost_mode` is"),
        ("a.ini", "", ".json, .yaml"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        resolve("O1", tmp_path / name)


def test_a_value_that_is_not_utf_8_is_refused(tmp_path):
    (path := tmp_path / "a.yaml").write_bytes("snapshots:\n  dir: größe\n---\n".encode("cp1252"))
    with pytest.raises(ConfigError, match=r"'gr..e' is not UTF-8; save the file as UTF-8"):
        resolve("O1", path)


def test_values_as_people_type_them():
    def config(mode, on, groups, share, cuts, level, skipped):
        return {
            "boost": {"mode": mode, "grad_freeze": on},
            "grad_freeze": {"param_groups": groups, "freeze_p": share},
            "common": {"gradient_split_groups": cuts},
            "recipe": {"level": level, "skip": [skipped]},
            "snapshots": {"dir": " 4 "},
        }

    clean = resolve("safe", config("manual", True, 4, 0.5, [1, 2], "O1", "muon"))
    assert clean.config.snapshots.dir == " 4 "
    assert resolve("safe", config("MANUAL", "TRUE", "4", ".5", ["1", 2], "o1", "Muon")) == clean
    assert (
        resolve("safe", config(" manual ", "true ", " 4.0", "5e-1", [1, "2"], " O1", "muon "))
        == clean
    )


def test_one_error_names_every_wrong_key():
    strays = {f"stray{index}": 1 for index in range(20)}
    config = {
        "boost": {"mode": "x", "less_bm": True},
        "muon": {"rate": -1},
        "schedule": 3,
        **strays,
    }
    with pytest.raises(ConfigError) as caught:
        resolve("O1", config)
    for key in ("boost.mode", "boost.less_bm", "muon.rate", "'schedule'", *strays):
        assert key in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.json"):
        resolve("O1", tmp_path / "absent.json")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"level": "saef"}, ValueError, "'saef'. Did you mean 'safe'"),
        ({"level": "o1"}, ValueError, "Did you mean 'O1'"),
        ({"level": 1}, TypeError, "level must be a string"),
        ({"config": manual(dim_reduce={})}, ValueError, "needs a basis"),
        ({"config": manual(loss_scale_group={"initial_scale": 0})}, ValueError, "initial_scale"),
        ({"config": {"snapshots": {}}}, TypeError, "dir must be the path"),
        ({"config": {"common": {"gradient_split_groups": [2, 99]}}}, ValueError, "holds 99"),
        ({"config": 5}, TypeError, "dict or the path"),
        ({"config": {"grad_freez": {}}}, ValueError, "Did you mean 'grad_freeze'"),
        ({"config": {"grad_freeze": {"freeze_prob": 1}}}, ValueError, "Did you mean 'freeze_p'"),
        (
            {"config": {"less_bn": {"freeze_p": 0.1}}},
            ValueError,
            "belongs in section 'grad_freeze'",
        ),
        ({"config": {"grad_freeze": {1: 2}}}, ValueError, "grad_freeze.1"),
        ({"config": {"grad_freeze": True}}, TypeError, "must hold keys"),
        ({"config": {"boost_mode": "O1"}}, ValueError, "`boost_mode` is sooner's level"),
        ({"config": {"grad_freeze": {"param_groups": "2.5"}}}, TypeError, "integer, got '2.5'"),
        ({"config": {"grad_freeze": {"freeze_p": "0,5"}}}, TypeError, "number, got '0,5'"),
        ({"config": {"muon": {"rate": "1e300"}}}, TypeError, "muon.rate.*'1e300'"),
        ({"config": {"boost": {"mode": "Manuel"}}}, ValueError, "Did you mean 'manual'"),
        ({"config": {"boost": {"less_bn": "yes"}}}, TypeError, "boost.less_bn.*'yes'"),
        ({"config": {"grad_freeze": {"param_groups": True}}}, TypeError, "integer, got True"),
        ({"config": {"grad_freeze": {"param_groups": 2.5}}}, TypeError, "integer, got 2.5"),
        ({"config": {"grad_freeze": {"freeze_p": 1.5}}}, ValueError, "freeze_p.*1.5"),
        ({"config": {"grad_freeze": {"freeze_p": float("nan")}}}, ValueError, "freeze_p.*nan"),
        ({"config": {"grad_freeze": {"freeze_type": 0, "freeze_p": 1}}}, ValueError, "endless"),
        ({"config": {"attention": {"use": "matmull"}}}, ValueError, "Did you mean 'matmul'"),
        ({"config": {"bfloat16": {"use": 1}}}, TypeError, "bfloat16.use"),
        ({"config": {"float32_convolutions": {"use": ["conv9"]}}}, ValueError, "mean 'conv1'"),
        ({"skip": ["grad_freze"]}, ValueError, "Did you mean 'grad_freeze'"),
        ({"skip": [3]}, TypeError, "names of methods"),
        ({"methods": [methods.LessBN]}, TypeError, "objects such as"),
        ({"methods": [methods.LessBN(), methods.LessBN()]}, ValueError, "twice"),
        ({"total_steps": 0}, ValueError, "total_steps must be at least 1, got 0"),
        ({"total_steps": "many"}, TypeError, "total_steps.*'many'"),
        ({"clip_norm": -1.0}, ValueError, "clip_norm.*-1"),
        ({"seed": None}, TypeError, "seed"),
        ({"example": "image.png"}, TypeError, "example must be a tensor"),
        ({"example": (1, 2)}, ValueError, "does not run on `example`"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_arguments_raise_and_change_nothing(arguments, error, message):
    model = small_resnet()
    optimizer = sgd(model)
    weights, state = weights_of(model), optimizer.state_dict()
    with pytest.raises(error, match=message):
        sooner.boost(model, optimizer, **{"level": "O1", **arguments})
    assert_same(weights_of(model), weights)
    assert optimizer.state_dict() == state
    assert "forward" not in vars(model)
    assert sooner.boost(model, optimizer, "O1").applied


def test_ignored_switches_and_sections_warn():
    with pytest.warns(SoonerWarning, match="ignores the listed switches"):
        assert not resolve("O0", {"boost": {"less_bn": True}}).switches["less_bn"]
    with pytest.warns(SoonerWarning, match="'grad_freeze' is ignored"):
        assert resolve("O0", {"grad_freeze": {"freeze_p": 0.1}}).config.grad_freeze.freeze_p == 0.7


def test_the_users_dict_is_not_modified():
    config = {
        "//": "note",
        "boost": {"mode": "manual", "adasum": True},
        "adasum": {"device_number": 2},
    }
    before = json.dumps(config)
    assert resolve("O0", config).config.common.device_number == 2
    assert json.dumps(config) == before


@pytest.mark.parametrize(
    ("arguments", "applied"),
    [
        ({"level": "O0"}, []),
        ({"level": "O1"}, ["less_bn", "fn_head", "grad_freeze", "centralization"]),
        ({"level": "O2", "skip": ["adasum", "less_bn"]}, ["grad_freeze", "centralization"]),
        ({"level": "O1", "config": {"boost": {"mode": "disable_all"}}}, []),
        (
            {"level": "O1", "config": {"less_bn": {"fn_flag": False, "gc_flag": False}}},
            ["less_bn", "grad_freeze"],
        ),
        ({"level": "O0", "config": {"channels_last": {"use": True}}}, ["channels_last"]),
        ({"level": "safe", "config": manual(grad_freeze={})}, ["grad_freeze"]),
    ],
)
def test_levels_and_modes_choose_the_methods(arguments, applied):
    model = small_resnet()
    assert sooner.boost(model, sgd(model), **arguments).applied == applied
