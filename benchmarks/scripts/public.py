"""Ten public training scripts, plain and under `sooner run`.

Their own requirements must be installed. `--public` holds these folders:

    folder                  from GitHub                        commit      score
    keras                   keras-team/keras                   3422977a5e  loss
    fastai                  fastai/fastai, its nbs/examples    5e8c07c4    loss
    sentence-transformers   huggingface/sentence-transformers  cad21198    correlation
    optuna-examples         optuna/optuna-examples             2e0b10b     best accuracy
    stat453                 rasbt/stat453-deep-learning-ss21   2202699     accuracy in percent
    accelerate              huggingface/accelerate             16cb6eb8    loss
    pytorch-lightning       Lightning-AI/pytorch-lightning     7f0c3436cd  loss
    makemore                karpathy/makemore                  988aa59     loss
    minGPT                  karpathy/minGPT                    37baab7     training loss
    torchdiffeq             rtqichen/torchdiffeq               657943a     accuracy

Accelerate's script gets a small fresh Llama.
"""

import argparse
import functools
import re
import shutil
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

from benchmarks.harness import Results, describe_machine, table
from benchmarks.scripts.inputs import SENTENCE_ENCODER, write_inputs
from benchmarks.scripts.runs import side_by_side, whole_run


class Script(NamedTuple):
    title: str
    command: str
    score: str
    # The score is the mean of so many last matches.
    last: int = 1


SCRIPTS = {
    "keras": Script(
        "Keras 3, `demo_subclass.py`",
        "{public}/keras/examples/demo_subclass.py",
        r"val_loss: ([0-9.]+)",
    ),
    "fastai": Script(
        "fastai, `mnist_blocks.py`",
        "{public}/fastai/mnist_blocks.py",
        r"(?m)\b0 +[0-9.]+ +([0-9.]+) +\d\d:\d\d",
    ),
    "sentence-transformers": Script(
        "sentence-transformers, `training_stsbenchmark.py`",
        "{public}/sentence-transformers/examples/sentence_transformer/training/sts/"
        f"training_stsbenchmark.py {SENTENCE_ENCODER}",
        r"Pearson: ([0-9.]+)",
    ),
    "optuna": Script(
        "Optuna, a sweep of 100 trials",
        "{public}/optuna-examples/pytorch/pytorch_simple.py",
        r"Value: +([0-9.]+)",
    ),
    "notebook": Script(
        "A course's notebook with an MLP",
        "{public}/stat453/L09/code/mlp-pytorch_softmax-crossentr.ipynb",
        r"Test Accuracy: ([0-9.]+)",
    ),
    "accelerate": Script(
        "`accelerate launch`, a language model",
        "accelerate launch --num_processes 1 {public}/accelerate/examples/by_feature/"
        "gradient_accumulation_for_autoregressive_models.py --cpu --per_device_batch_size 16",
        r"eval_loss: ([0-9.]+)",
    ),
    "fabric": Script(
        "`fabric run`, a CNN",
        "fabric run --main-port 2940{core} "
        "{public}/pytorch-lightning/examples/fabric/image_classifier/train_fabric.py --epochs 2",
        r"Average loss: ([0-9.]+)",
    ),
    "makemore": Script(
        "makemore",
        "{public}/makemore/makemore.py --input-file {public}/makemore/names.txt --max-steps 501 "
        "--num-workers 0",
        r"test loss: ([0-9.]+)",
    ),
    "minGPT": Script(
        "minGPT, `chargpt.py`",
        "{public}/minGPT/projects/chargpt/chargpt.py --model.model_type=gpt-micro "
        "--data.block_size=32 --trainer.batch_size=32 --trainer.max_iters=151 "
        "--trainer.num_workers=0",
        r"train loss ([0-9.]+)",
        4,
    ),
    "torchdiffeq": Script(
        "torchdiffeq, `odenet_mnist.py`",
        "{public}/torchdiffeq/examples/odenet_mnist.py --network resnet --nepochs 6 "
        "--batch_size 32 --test_batch_size 100",
        r"Test Acc ([0-9.]+)",
    ),
}


def _run(
    name: str, public: Path, work: Path, seed: int, boosted: bool, core: int
) -> dict[str, Any]:
    script, inputs = SCRIPTS[name], work / "inputs"
    shutil.rmtree(folder := work / f"{name}-{'boosted' if boosted else 'plain'}", True)
    folder.mkdir()
    for path in inputs.iterdir():
        (folder / path.name).symlink_to(path)
    variables = {"KERAS_BACKEND": "torch", "HF_HUB_OFFLINE": "1", "MPLBACKEND": "agg"}
    homes = {"KERAS_HOME": "keras", "FASTAI_HOME": "fastai", "TORCH_HOME": "torch"}
    homes |= {"IPYTHONDIR": "ipython", "HF_DATASETS_CACHE": "datasets"}
    variables |= {variable: str(folder / home) for variable, home in homes.items()}
    words = [word.format(public=public, core=core) for word in script.command.split()]
    figures, output = whole_run(
        words, folder, seed, boosted=boosted, core=core, variables=variables
    )
    (folder / "output.txt").write_text(output, "utf-8")
    scores = re.findall(script.score, output)[-script.last :]
    return {**figures, "score": fmean(map(float, scores))}


def _row(name: str, pairs: list[dict[str, Any]]) -> list[str]:
    def values(arm: str, key: str) -> list[Any]:
        return [pair[arm][key] for pair in pairs]

    def score(arm: str) -> str:
        scores = values(arm, "score")
        deviation = f" ± {float(f'{stdev(scores):.2g}'):g}" if scores[1:] else ""
        return f"{fmean(scores):.4g}{deviation}"

    return [
        SCRIPTS[name].title,
        *(f"{median(values(arm, 'seconds')):.1f} s" for arm in ("plain", "boosted")),
        f"{median(p['plain']['seconds'] / p['boosted']['seconds'] for p in pairs):.2f}×",
        f"{median(values('boosted', 'script_gain')):.2f}×",
        score("plain"),
        score("boosted"),
    ]


def summary(measurements: dict[str, Any]) -> str:
    pairs: dict[str, list[dict[str, Any]]] = {}
    for key, pair in measurements.items():
        pairs.setdefault(key.partition("/")[0], []).append(pair)
    rows = [_row(name, pairs[name]) for name in SCRIPTS if name in pairs]
    headings = ["Script", "Plain", "Boosted", "Gain", "Stated", "Plain score", "Boosted score"]
    return table(headings, rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.scripts.public",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--public", type=Path, required=True, help="the scripts' repositories")
    parser.add_argument("--data", type=Path, required=True, help="holds banking77/ and gsm8k/")
    parser.add_argument("--work", type=Path, required=True, help="for inputs and outputs")
    parser.add_argument("--out", type=Path, required=True, help="resumed if it exists")
    parser.add_argument("--only", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    results = Results(arguments.out, describe_machine("cpu"))
    public, work = arguments.public.absolute(), arguments.work.absolute()
    write_inputs(work / "inputs", public, arguments.data)
    for name in arguments.only:
        for seed in arguments.seeds:
            run = functools.partial(_run, name, public, work, seed)
            results.measure(f"{name}/{seed}", side_by_side, run, seed)
    print(summary(results.measurements))


if __name__ == "__main__":
    main()
