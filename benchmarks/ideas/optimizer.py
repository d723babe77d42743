"""Muon and AdamW written out, with a switch for each idea that was tried on them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sooner.functional.orthogonal import orthogonalize

_SOAP_INTERVAL = 20


@dataclass(frozen=True)
class Recipe:
    steps: int
    learning_rate: float
    # For the hidden weights: "adamw", "muon" or "soap".
    hidden: str = "muon"
    # Factors on Muon's usual peak, and on AdamW's learning rate for these two layers.
    muon: float = 1
    embeddings: float = 1
    head: float = 1
    momentum: float = 0.8
    # Muon steps once in this many updates.
    interval: int = 1
    # Muon's warm-up is this many times as steep as the schedule's.
    steepness: float = 1
    # NorMuon's average of each neuron's squared steps. 0 keeps none, and 1 leaves NorMuon out.
    neuron_beta: float = 1
    beta1: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 0.01
    is_cautious: bool = False
    # If not 0, the position table starts as sinusoids, with this many times its usual size.
    sinusoids: float = 0
    # Beside Muon or SOAP, embeddings start at this share of their usual size.
    embedding_size: float = 0.1
    seed: int = 0


class Optimizers:
    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.recipe, self.updates = recipe, 0
        *linears, head = (m.weight for m in model.modules() if isinstance(m, nn.Linear))
        tables = [m.weight for m in model.modules() if isinstance(m, nn.Embedding)]
        self.hidden = [] if recipe.hidden == "adamw" else linears[0 if tables else 1 :]
        self.states: dict[Tensor, dict[str, Tensor]] = {p: {} for p in self.hidden}
        taken = {head, *tables, *self.hidden}
        groups = [
            {"params": [p for p in model.parameters() if p not in taken], "factor": 1},
            {"params": tables, "factor": recipe.embeddings},
            {"params": [head], "factor": recipe.head},
        ]
        self.adamw = torch.optim.AdamW(groups, betas=(recipe.beta1, recipe.beta2), fused=True)

    @torch.no_grad()
    def step(self) -> None:
        """With the benchmarks' schedule: a warm-up over 15% of the run, then a linear decay."""
        recipe, self.updates = self.recipe, self.updates + 1
        rising = self.updates / (0.15 * recipe.steps)
        falling = min(1, (recipe.steps - self.updates + 1) / (0.85 * recipe.steps))
        learning_rate = recipe.learning_rate * min(rising, falling)
        for group in self.adamw.param_groups:
            group["lr"] = learning_rate * group["factor"]
        self.adamw.step()
        self.adamw.zero_grad()
        peak = 0.03 * recipe.muon * (max(recipe.steps / recipe.interval, 200) / 400) ** -0.4
        share = min(rising * recipe.steepness, falling)
        for weight, state in self.states.items():
            gradient, weight.grad = weight.grad, None
            if recipe.hidden == "soap":
                step = learning_rate * self._soap(gradient, state)
            else:
                average = state.setdefault("average", torch.zeros_like(gradient))
                average.lerp_(gradient, 1 - recipe.momentum)
                if self.updates % recipe.interval:
                    continue
                step = peak * share * self._muon(gradient.lerp(average, recipe.momentum), state)
            decay = weight * (learning_rate * recipe.weight_decay * recipe.interval)
            weight -= step + (decay * (step * weight > 0) if recipe.is_cautious else decay)

    def _muon(self, ahead: Tensor, state: dict[str, Tensor]) -> Tensor:
        recipe, (rows, columns) = self.recipe, ahead.shape
        blocks = 3 if rows == 3 * columns else 1
        step = orthogonalize(ahead.unflatten(0, (blocks, -1))).flatten(0, 1)
        if recipe.neuron_beta < 1:
            squares = state.setdefault("squares", torch.zeros(rows, 1))
            squares.lerp_(step.square().mean(1, keepdim=True), 1 - recipe.neuron_beta)
            even = step / squares.sqrt().clamp_min(1e-10)
            step = even * (step.norm() / even.norm())
        return step * math.sqrt(max(1, rows / blocks / columns))

    def _soap(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Adam in the eigenbases of the gradient's two covariances (Vyas et al., 2024)."""
        for side, matrix in (("left", gradient), ("right", gradient.T)):
            covariance = matrix @ matrix.T
            state.setdefault(f"{side} covariance", covariance).lerp_(covariance, 0.05)
            if side not in state:
                state[side] = torch.linalg.eigh(covariance).eigenvectors.flip(1)
            elif self.updates % _SOAP_INTERVAL == 0:
                state[side] = torch.linalg.qr(state[f"{side} covariance"] @ state[side]).Q
        left, right = state["left"], state["right"]
        average, squares = (state.setdefault(k, torch.zeros_like(gradient)) for k in ("m", "v"))
        average.lerp_(gradient, 0.1)
        squares.lerp_((left.T @ gradient @ right).square(), 0.01)
        turned = left.T @ average @ right / (1 - 0.9**self.updates)
        return left @ (turned / (squares / (1 - 0.99**self.updates)).sqrt().add(1e-8)) @ right.T
