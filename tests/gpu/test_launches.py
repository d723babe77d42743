"""A steady step costs the host no more than an expert's does."""

import pytest
import torch
import torch.nn.functional as F
from support import pinned

import sooner
from benchmarks.peers import import_peer
from sooner import methods as m
from sooner.demo.resnet import ResNet
from sooner.demo.training import make_optimizer

_SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
_SIZES |= {"num_attention_heads": 2}
# The guard sends its numbers once in so many updates, and one more is watched.
_STEADY_STEPS = 17


def resnet20():
    return ResNet(), {"x": torch.randn(2, 3, 8, 8)}


def bert():
    transformers = import_peer("transformers")
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**_SIZES))
    return model, {"input_ids": torch.randint(96, (2, 8))}


def llama():
    transformers, tokens = import_peer("transformers"), torch.randint(96, (2, 8))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **_SIZES))
    return model, {"input_ids": tokens, "labels": tokens}


def lora():
    peft, (model, inputs) = import_peer("peft"), llama()
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")), inputs


def steady_steps(simulation, build, dtype, *, is_boosted):
    """The expert has autocast, a loss scale for float16, channels-last and a fused optimizer."""
    torch.manual_seed(0)
    model, inputs = build()
    model.to("cuda", memory_format=torch.preserve_format if is_boosted else torch.channels_last)
    inputs = {key: value.cuda() for key, value in inputs.items()}
    trained, y = [p for p in model.parameters() if p.requires_grad], torch.arange(2).cuda()
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=None if is_boosted else True)
    scaler = torch.amp.GradScaler("cuda", 64.0, enabled=dtype == "float16" and not is_boosted)
    # Models so small would not repay their casts.
    run = is_boosted and sooner.boost(model, optimizer, config={dtype: {"use": "untimed"}})

    def step():
        cast = torch.autocast("cuda", getattr(torch, dtype))
        output = model(**inputs) if is_boosted else cast(model)(**inputs)
        logits = getattr(output, "logits", output)
        loss = output.loss if "labels" in inputs else F.cross_entropy(logits.float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    for _ in range(14 if is_boosted else 1):
        step()
    count = _STEADY_STEPS if is_boosted else 1
    with simulation.watching() as seen:
        for _ in range(count):
            step()
    assert not run or {dtype, "fused_optimizer"} <= set(run.applied)
    return seen.launches.total() / count, {place: n / count for place, n in seen.waits.items()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("build", [resnet20, bert, llama, lora])
def test_safe_has_the_experts_launches_and_no_wait_of_its_own(simulation, build, dtype):
    simulation.settings.capability = (9, 0) if dtype == "bfloat16" else (7, 5)
    launches, waits = steady_steps(simulation, build, dtype, is_boosted=True)
    experts_launches, experts_waits = steady_steps(simulation, build, dtype, is_boosted=False)
    assert launches <= 1.05 * experts_launches
    assert waits == experts_waits


def test_fast_does_not_wait_for_a_scalers_flag(simulation):
    model = ResNet().cuda()
    optimizer, scaler = make_optimizer(model, 0.05, True), torch.amp.GradScaler("cuda", 64.0)
    run = sooner.boost(model, optimizer, "fast", total_steps=1000, config=pinned())
    x, y = torch.randn(64, 3, 8, 8, device="cuda"), torch.arange(64, device="cuda") % 10
    for _ in range(14):  # the first ten are timed
        with simulation.watching() as seen:
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert {"muon", "schedule", "progressive_freezing"} <= set(run.applied)
    assert seen.waits == {}


def test_muon_adds_at_most_100_launches_to_resnet20(simulation):
    def launches(methods):
        model = ResNet().to("cuda", memory_format=torch.channels_last)
        optimizer = make_optimizer(model, 0.05, True)
        run = sooner.boost(model, optimizer, "O0", methods=methods, total_steps=1000)
        x, y = torch.randn(2, 3, 8, 8, device="cuda"), torch.arange(2, device="cuda")
        for _ in range(3):
            with simulation.watching() as seen:
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert (len(run.applied), seen.waits) == (len(methods), {})
        return seen.launches.total()

    assert launches([m.Muon()]) - launches([]) <= 100
