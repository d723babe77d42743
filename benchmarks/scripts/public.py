"""Ten public training scripts, plain and under `sooner run`. docs/run.md says what it needs."""

import argparse
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

import torch

from benchmarks.harness import Results, describe_machine, table
from benchmarks.scripts.inputs import write_inputs
from benchmarks.scripts.runs import whole_run


class Script(NamedTuple):
    file: str
    arguments: str
    score: str
    # The score is the mean of so many last matches.
    last: int = 1


SCRIPTS = {
    "mnist": Script(
        "examples/mnist/main.py",
        "--epochs 1 --seed {seed}",
        r"Average loss: ([0-9.]+)",
    ),
    "vae": Script("examples/vae/main.py", "--epochs 5 --seed {seed}", r"set loss: ([0-9.]+)"),
    "dcgan": Script(
        "examples/dcgan/main.py",
        "--dataset folder --dataroot {data}/images/train --batchSize 16 --ngf 16 --ndf 16 "
        "--niter 2 --manualSeed {seed}",
        r"Loss_G: ([0-9.]+)",
        40,
    ),
    "word_language_model": Script(
        "examples/word_language_model/main.py",
        "--data {data}/words --use-optimizer --lr 0.003 --batch_size 10 --epochs 2 --seed {seed}",
        r"test loss +([0-9.]+)",
    ),
    "nanoGPT": Script(
        "nanoGPT/train.py",
        "--dataset={data}/characters-{seed} --device=cpu --compile=False --block_size=64 "
        "--n_layer=2 --n_head=4 --n_embd=128 --dropout=0.1 --gradient_accumulation_steps=1 "
        "--max_iters=100 --lr_decay_iters=100 --warmup_iters=10 --learning_rate=0.003 "
        "--eval_interval=100 --eval_iters=10",
        r"val loss ([0-9.]+)",
    ),
    "ppo": Script(
        "cleanrl/cleanrl/ppo.py",
        "--total-timesteps 20000 --seed {seed}",
        r"episodic_return=\[?([-0-9.]+)",
        40,
    ),
    "sac": Script(
        "cleanrl/cleanrl/sac_continuous_action.py",
        "--env-id Pendulum-v1 --total-timesteps 400 --learning-starts 150 --seed {seed}",
        r"episodic_return=\[?([-0-9.]+)",
        2,
    ),
    "trl": Script(
        "trl/sft.py",
        "--model_name_or_path distilbert/distilgpt2 --dataset_name {data}/problems --use_peft "
        "--use_cpu --bf16 false --max_length 16 --per_device_train_batch_size 1 --max_steps 20 "
        "--learning_rate 0.002 --report_to none --output_dir out --seed {seed}",
        r"'train_loss': '?([0-9.]+)",
    ),
    "diffusers": Script(
        "diffusers/train_unconditional.py",
        "--train_data_dir {data}/images/train --model_config_name_or_path {data}/unet.json "
        "--resolution 16 --train_batch_size 8 --num_epochs 1 --use_ema --random_flip "
        "--learning_rate 0.002 --lr_warmup_steps 5 --eval_batch_size 1 "
        "--ddpm_num_inference_steps 2",
        r"loss=([0-9.]+)",
        40,
    ),
    "timm": Script(
        "pytorch-image-models/train.py",
        "--data-dir {data}/images --val-split test --model resnet10t --num-classes 10 "
        "--img-size 32 --batch-size 32 --epochs 2 --warmup-epochs 0 --lr 0.02 --workers 1 "
        "--device cpu --model-ema --model-ema-decay 0.9 --seed {seed}",
        r"Test: .*Loss: +[0-9.]+ \( *([0-9.]+)\)",
    ),
}


def _run(name: str, public: Path, data: Path, seed: int, boosted: bool) -> dict[str, Any]:
    script = SCRIPTS[name]
    file, folder = public / script.file, data.parent / f"{name}-{'boosted' if boosted else 'plain'}"
    words = [str(file), *(w.format(data=data, seed=seed) for w in script.arguments.split())]
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "results").mkdir(parents=True)  # the VAE saves its pictures there
    if name == "nanoGPT":  # it reads this from the working directory
        shutil.copy(file.parent / "configurator.py", folder)
    is_cleanrl = script.file.startswith("cleanrl")
    figures, output = whole_run(
        words,
        folder,
        boosted=boosted,
        core=(seed + boosted) % 2,
        path=[public / "cleanrl", public / "old-gymnasium"] * is_cleanrl,
        variables={"DEFINE_TORCHVISION_OPERATORS": "" if torch.version.cuda else "1"},
    )
    scores = re.findall(script.score, output)[-script.last :]
    return {**figures, "score": fmean(map(float, scores))}


def _pair(*arguments: Any) -> dict[str, Any]:
    """At the same time, on a core each, so that the machine's drift hits both alike."""
    with ThreadPoolExecutor(2) as pool:
        plain, boosted = pool.map(lambda boosted: _run(*arguments, boosted), (False, True))
    return {"plain": plain, "boosted": boosted}


def _row(name: str, pairs: list[dict[str, Any]]) -> list[str]:
    def values(arm: str, key: str) -> list[Any]:
        return [pair[arm][key] for pair in pairs]

    def score(arm: str) -> str:
        scores = values(arm, "score")
        deviation = f" ± {float(f'{stdev(scores):.2g}'):g}" if scores[1:] else ""
        return f"{fmean(scores):.4g}{deviation}"

    def difference(key: str) -> float:
        return median(pair["boosted"][key] - pair["plain"][key] for pair in pairs)

    gain = median(p["plain"]["update_seconds"] / p["boosted"]["update_seconds"] for p in pairs)
    stated = median(1 + sum(g - 1 for g in gains) for gains in values("boosted", "stated_gains"))
    return [
        f"`{SCRIPTS[name].file}`",
        f"{median(values('plain', 'seconds')):.1f} s",
        *(f"{difference(key):+.2f} s" for key in ("seconds", "until_first_update")),
        f"{gain:.2f}×",
        f"{stated:.2f}×",
        score("plain"),
        score("boosted"),
    ]


def summary(measurements: dict[str, Any]) -> str:
    pairs: dict[str, list[dict[str, Any]]] = {}
    for key, pair in measurements.items():
        pairs.setdefault(key.partition("/")[0], []).append(pair)
    times = ["Plain run", "Whole run", "First update", "Update gain", "Stated"]
    rows = [_row(name, pairs[name]) for name in SCRIPTS if name in pairs]
    return table(["Script", *times, "Plain score", "Boosted score"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scripts.public", description=__doc__)
    parser.add_argument("--public", type=Path, required=True, help="the scripts' repositories")
    parser.add_argument("--data", type=Path, required=True, help="holds cifar10/ and gsm8k/")
    parser.add_argument("--out", type=Path, required=True, help="resumed if it exists")
    parser.add_argument("--work", type=Path, help="keeps the inputs and the last runs' output")
    parser.add_argument("--only", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--seeds", type=int, nargs="+", choices=range(10), default=[1, 2, 3])
    arguments = parser.parse_args()
    results = Results(arguments.out, {**describe_machine("cpu"), "threads": 1})
    with tempfile.TemporaryDirectory() as temporary:
        write_inputs(data := Path(arguments.work or temporary).absolute() / "data", arguments.data)
        for name in arguments.only:
            given = (_pair, name, arguments.public.absolute(), data)
            for seed in arguments.seeds:
                results.measure(f"{name}/{seed}", *given, seed)
    print(summary(results.measurements))


if __name__ == "__main__":
    main()
