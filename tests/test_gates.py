"""A steady step of level "safe" is the step that an expert would write. Nothing is timed."""

import contextlib
import copy
import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import sooner
from benchmarks.models import GPT, logits_of
from benchmarks.peers import import_peer
from sooner.demo.resnet import ResNet

PASSES = []
# Past the updates that are timed, and a whole period of those that are watched and are not.
WARM, STEADY = 14, 17


def lora():
    peft, transformers = map(import_peer, ("peft", "transformers"))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    adapters = peft.LoraConfig(r=8, target_modules="all-linear")
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)


TOKENS = torch.arange(4 * 32).view(4, 32)
MODELS = {
    "resnet": (ResNet, torch.linspace(-1, 1, 4 * 3 * 256).view(4, 3, 16, 16), torch.arange(4)),
    "gpt": (lambda: GPT(64, 4, 2), TOKENS, TOKENS),
    "lora": (lora, TOKENS, TOKENS),
}


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


class Arm:
    def __init__(self, model, x, y, *, is_expert):
        self.model, self.x, self.y, self.is_expert = model, x, y, is_expert
        if is_expert and x.dim() == 4:
            model.to(memory_format=torch.channels_last)
        trained = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, 1e-4, fused=is_expert or None)

    def steps(self, count):
        for _ in range(count):
            lowering = torch.autocast("cpu") if self.is_expert else contextlib.nullcontext()
            with lowering:
                logits = logits_of(self.model(self.x))
            F.cross_entropy(logits.float().flatten(0, -2), self.y.flatten()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def operators(self):
        with Operators() as seen:
            self.steps(STEADY)
        return seen.count

    def python_calls(self):
        calls = []
        gc.collect()  # finalizers of other tests' objects would count
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(None))
        try:
            self.steps(STEADY)
        finally:
            sys.setprofile(None)
        return len(calls)

    def saved_bytes(self):
        storages = {}

        def note(tensor):
            storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.steps(1)
        return sum(storage.nbytes() for storage in storages.values())


@pytest.fixture(scope="module", params=MODELS)
def arms(request):
    """So that the models can be small, and any processor serves, bfloat16 need not pay."""
    make, x, y = MODELS[request.param]
    torch.manual_seed(0)
    safe = Arm(make(), x, y, is_expert=False)
    expert = Arm(copy.deepcopy(safe.model), x, y, is_expert=True)
    # Both keep torch's attention kernel. The other one trades operators for time on a CPU.
    config = {"bfloat16": {"use": "untimed"}, "attention": {"use": "default"}}
    run = sooner.boost(safe.model, safe.optimizer, config=config, total_steps=99)
    for arm in (safe, expert):
        arm.steps(WARM)
    yield safe, expert
    assert {"bfloat16", "fused_optimizer"} <= set(run.applied)
    run.remove()


@pytest.mark.parametrize(
    ("count", "most"), [("operators", 1.05), ("python_calls", 1.3), ("saved_bytes", 1.1)]
)
def test_a_steady_step_costs_what_the_experts_does(arms, count, most):
    ours, experts = (getattr(arm, count)() for arm in arms)
    assert ours <= most * experts


@pytest.mark.parametrize(
    ("level", "config", "extra"),
    [("safe", None, 0), ("safe", {"bfloat16": {"use": "regions"}}, 1), ("fast", None, 1)],
)
@pytest.mark.parametrize("name", ["resnet", "gpt"])
def test_before_the_second_update_the_model_runs_at_most_once_more(name, level, config, extra):
    make, x, y = MODELS[name]

    model = make()

    class Counted(type(model)):
        def forward(self, x):
            PASSES.append(None)
            return super().forward(x)

    PASSES.clear()
    model.__class__ = Counted
    arm = Arm(model, x, y, is_expert=False)
    run = sooner.boost(model, arm.optimizer, level, config=config, total_steps=99)
    arm.steps(2)
    assert len(PASSES) == 2 + extra
    run.remove()
