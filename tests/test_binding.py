"""What a run attaches to, and when: other entry points, more optimizers, a second call."""

import copy
import gc
import io

import pytest
import torch
from contract import batch
from networks import small_resnet
from scripted import wide_mlp
from support import assert_same, sgd, weights_of
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import sooner
from sooner.errors import ConfigError
from sooner.methods import Method

UNTIMED = {"bfloat16": {"use": "untimed"}}


class Recorder(Method):
    name = "recorder"
    watches_forward = serves_any_optimizer = True

    def set_up(self):
        self.plans, self.backwards, self.updates = [], [], []

    def prepare(self, dry_run):
        self.plans.append(dry_run.batch.shapes)

    def after_backward(self, backward):
        self.backwards.append(backward)

    def gradients_ready(self, update):
        self.updates.append(update)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = wide_mlp(), wide_mlp(outputs=1)

    def get_action_and_value(self, x):
        return self.actor(x), self.critic(x)

    def learn(self, x, optimizer):
        step(optimizer, sum(t.sub(1).square().mean() for t in self.get_action_and_value(x)))
        return self.actor[0].weight.sum()


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(model, optimizer, steps=1, size=8):
    for _ in range(steps):
        step(optimizer, model(torch.randn(size, 16)).sub(1).square().mean())


def test_events_carry_the_batch_and_the_loss():
    model, recorder, x = wide_mlp(), Recorder(), torch.randn(8, 16)
    optimizer = sgd(model)
    sooner.boost(model, optimizer, "O0", methods=[recorder])
    losses = [model(part).square().mean() for part in (x[:6], x[6:])]
    for loss in losses:
        loss.backward()
    optimizer.step()
    assert_same(recorder.backwards[0].inputs.args[0], x[:6])
    assert [event.loss for event in recorder.backwards] == losses
    (update,) = recorder.updates
    assert [part.shapes for part in update.batches] == [((6, 16),), ((2, 16),)]
    assert update.loss == losses[1]


def test_a_method_cannot_change_its_context():
    model, recorder = wide_mlp(), Recorder()
    sooner.boost(model, sgd(model), "O0", methods=[recorder])
    context = recorder.context
    for name in (*(name for name in dir(context) if name[0] != "_"), "anything"):
        with pytest.raises(AttributeError):
            setattr(context, name, None)
    with pytest.raises(AttributeError):
        context.budget.updates = 5


def test_one_plan_serves_a_new_group_a_load_a_dtype_and_a_new_size():
    model, recorder = wide_mlp(), Recorder()
    optimizer = sgd(model[2:], momentum=0)
    sooner.boost(model, optimizer, "O0", methods=[recorder])
    changes = [
        lambda: None,
        lambda: optimizer.add_param_group({"params": model[0].parameters()}),
        lambda: optimizer.load_state_dict(optimizer.state_dict()),
    ]
    for count, change in enumerate(changes, 1):
        change()
        train(model, optimizer, 3)
        assert len(recorder.plans) == count
    train(model, optimizer, 1, size=2)  # the last batch of an epoch
    train(model, optimizer, 20, size=64)
    assert recorder.plans[3:] == [((64, 16),)]
    step(optimizer, model.double()(torch.randn(64, 16).double()).sum())
    assert len(recorder.plans) == 5


class Bystander(Recorder):
    def prepare(self, dry_run):
        super().prepare(dry_run)
        self.applied = False


def test_few_updates_are_watched_while_no_method_needs_them_and_changes_are_still_seen():
    model, bystander = wide_mlp(), Bystander()
    plain = copy.deepcopy(model)
    optimizer, plain_optimizer = sgd(model), sgd(plain)
    run = sooner.boost(model, optimizer, "O0", methods=[bystander])
    for pair in ((model, optimizer), (plain, plain_optimizer)):
        torch.manual_seed(0)
        train(*pair, steps=40)
    assert_same(weights_of(model), weights_of(plain))
    assert (run.updates, len(bystander.backwards)) == (40, 3)
    assert len(run._runtime.run_state.recent_steps) == 3
    train(model, optimizer, steps=34, size=64)
    assert bystander.plans == [((8, 16),), ((64, 16),)]
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer)
    assert len(bystander.plans) == 3


def test_a_method_that_the_loop_trains_through_is_a_training_pass():
    agent, recorder, x = Agent(), Recorder(), torch.randn(8, 16)
    optimizer = sgd(agent)
    run = sooner.boost(agent, optimizer, "O0", config=UNTIMED, methods=[recorder])
    for _ in range(3):
        agent.learn(x, optimizer)  # which must never get a dry run
    assert (run.updates, len(recorder.backwards)) == (3, 2)
    assert "bfloat16" in run.applied
    exact = copy.deepcopy(agent).get_action_and_value(x)[0]
    assert not agent.get_action_and_value(x)[0].equal(exact)
    assert_same(agent.eval().get_action_and_value(x)[0], exact)


def test_an_actor_and_a_critic_with_an_optimizer_each():
    agent, x = Agent(), torch.randn(8, 16)
    plain = copy.deepcopy(agent)
    for network in (plain, agent):
        optimizers = [sgd(network.actor), torch.optim.Adam(network.critic.parameters())]
        if network is agent:
            run = sooner.boost(agent, optimizers, config=UNTIMED)
        for _ in range(5):
            step(optimizers[0], network.actor(x).sub(1).square().mean())
            step(optimizers[1], network.critic(x).sub(1).square().mean())
    assert run.updates == 5
    assert "bfloat16" in run.applied
    for name in ("actor.2.weight", "critic.2.weight"):
        lowered, exact = agent.get_parameter(name), plain.get_parameter(name)
        assert 0 < (lowered - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("form", ["a run each", "one run"])
def test_a_gan_trains_as_the_plain_one_does(form):
    def fit(is_boosted):
        torch.manual_seed(0)
        pair = nn.ModuleDict({"generator": wide_mlp(outputs=16), "critic": wide_mlp(outputs=1)})
        optimizers = [sgd(network) for network in pair.values()]
        targets = zip(pair.values(), optimizers, strict=True)
        if is_boosted:
            for model, own in targets if form == "a run each" else [(pair, optimizers)]:
                sooner.boost(model, own, skip=["bfloat16"])
        for _ in range(12):
            fake, real = pair.generator(torch.randn(8, 16)), torch.randn(8, 16) + 1
            step(optimizers[1], pair.critic(fake.detach()).mean() - pair.critic(real).mean())
            step(optimizers[0], -pair.critic(fake).mean())
        return weights_of(pair)

    torch.testing.assert_close(fit(True), fit(False))


def test_a_run_may_be_collected_in_the_middle_of_another_optimizers_step():
    dropped = [model := wide_mlp(), sooner.boost(model, sgd(model))]
    del model

    def drop(*_):
        dropped.clear()
        gc.collect()

    optimizer, seen = sgd(wide_mlp()), []
    with (
        register_optimizer_step_post_hook(drop),
        register_optimizer_step_post_hook(lambda *_: seen.append(1)),
    ):
        optimizer.step()
    assert seen == [1]


def test_an_optimizer_that_is_built_after_the_call_takes_the_run_over():
    model = wide_mlp()
    run = sooner.boost(model, optimizer := sgd(model), config=UNTIMED)
    train(model, optimizer, 3)
    train(model, torch.optim.Adam(model.parameters()), 10)
    assert run.updates >= 3 + 8
    assert "bfloat16" in run.applied


@pytest.mark.parametrize("level", ["safe", "fast", "O1"])
def test_a_notebook_cell_can_be_run_again(level):
    model, (x, y) = small_resnet(), batch(0)
    runs = []
    for _ in range(2):
        optimizer = sgd(model)
        runs.append(sooner.boost(model, optimizer, level, total_steps=10, skip=["less_bn"]))
        for _ in range(3):
            step(optimizer, nn.functional.cross_entropy(model(x), y))
    assert [run.updates for run in runs] == [3, 3]
    assert "removed" in runs[0].report()
    sooner.remove(model)
    assert not any("forward" in vars(module) for module in model.modules())
    assert "step" not in vars(optimizer)
    sooner.remove(model)


def test_a_second_call_that_fails_leaves_the_first_run_at_work():
    model = wide_mlp()
    run = sooner.boost(model, optimizer := sgd(model), config=UNTIMED)
    with pytest.raises(ConfigError, match="no convolution"):
        sooner.boost(model, sgd(model), config={"float32_convolutions": {"use": ["x"]}})
    train(model, optimizer, 2)
    assert run.updates == 2
    assert "bfloat16" in run.applied


@pytest.mark.parametrize("level", ["safe", "fast"])
def test_a_whole_model_is_saved_as_the_plain_one_is(level):
    def names_in_file():
        torch.save(model, file := io.BytesIO())
        file.seek(0)
        return set(torch.serialization.get_unsafe_globals_in_checkpoint(file))

    model, (x, y) = small_resnet(), batch(0)
    expected, optimizer = names_in_file(), sgd(model)
    sooner.boost(model, optimizer, level, config=UNTIMED, total_steps=10)
    for _ in range(9):
        loss = nn.functional.cross_entropy(model(x), y)
        assert names_in_file() == expected
        step(optimizer, loss)
