"""Several answers to one prompt: pairs for TRL's `DPOTrainer`, and groups as in GRPO."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.fine_tuning.examples import DECODER, IGNORED, Batch, gsm8k, tokenizer_of
from benchmarks.peers import import_peer
from sooner.hardware.devices import has_native_bfloat16

_PROMPT, _ANSWER = 64, 32
# A prompt, and its answers. The first is the right one.
Group = tuple[list[int], list[list[int]]]


def prompts(folder: Path, split: str, answers: int) -> list[Group]:
    """GSM8K, cut to equal lengths so that nothing is padding. Wrong answers are other problems'."""
    problems = [
        (tokens[start - _PROMPT : start], tokens[start : start + _ANSWER])
        for tokens, labels in gsm8k(folder, split)
        if _PROMPT <= (start := labels.count(IGNORED)) <= len(tokens) - _ANSWER
    ]
    return [
        (prompt, [problems[index - other][1] for other in range(answers)])
        for index, (prompt, _) in enumerate(problems)
    ]


def in_groups(groups: list[Group]) -> Batch:
    rewards = torch.tensor([[i == 0 for i in range(len(own))] for _, own in groups]).float()
    return {
        "input_ids": torch.tensor([prompt + answer for prompt, own in groups for answer in own]),
        "advantages": (rewards - rewards.mean(1, keepdim=True)).flatten(),
    }


def group_loss(model: nn.Module, batch: Batch) -> Tensor:
    """GRPO's loss on the policy's own samples, without a reference model."""
    tokens = batch["input_ids"]
    logits = model(input_ids=tokens, logits_to_keep=_ANSWER + 1).logits[:, :-1]
    chosen = logits.float().log_softmax(-1).gather(-1, tokens[:, -_ANSWER:, None])[..., 0]
    return -(batch["advantages"] * chosen.mean(1)).mean()


def train_on_pairs(
    model: nn.Module,
    optimizers: tuple[Any, Any],
    pairs: list[Group],
    callbacks: list[Any],
    on_start: Callable[[], None],
    on_step: Callable[[float], None],
    **settings: Any,
) -> None:
    """Every arm keeps TRL's default of autocast, and none has activation checkpoints."""
    transformers, trl, datasets = map(import_peer, ("transformers", "trl", "datasets"))

    class Trainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset  # it holds tokens already

    class Steps(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                on_step(logs["loss"])

    rows = [{"prompt_ids": p, "chosen_ids": good, "rejected_ids": bad} for p, (good, bad) in pairs]
    device = next(model.parameters()).device
    settings |= {"use_cpu": device.type == "cpu", "bf16": has_native_bfloat16(device)}
    settings |= {"gradient_checkpointing": False, "save_strategy": "no", "logging_steps": 1}
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            model,
            args=trl.DPOConfig(folder, disable_tqdm=True, **settings),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer_of(DECODER),
            optimizers=optimizers,
            callbacks=[*callbacks, Steps()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        on_start()
        trainer.train()
