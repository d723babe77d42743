"""Reinforcement learning on CartPole, after CleanRL's scripts."""

import copy
import statistics

import gymnasium
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical

from benchmarks.convergence.kinds import Boost, kind, mlp, sample, update


class CartPole:
    """Starts each episode by itself, and keeps their returns."""

    def __init__(self) -> None:
        self._world = gymnasium.make("CartPole-v1", disable_env_checker=True)
        self.state = torch.from_numpy(self._world.reset(seed=torch.initial_seed())[0])
        self._returns = [0]

    def step(self, action: int) -> tuple[Tensor, bool]:
        """The state that follows, and whether the pole fell."""
        state, _, fell, timed_out, _ = self._world.step(action)
        self._returns[-1] += 1
        self.state = following = torch.from_numpy(state)
        if fell or timed_out:
            self._returns.append(0)
            self.state = torch.from_numpy(self._world.reset()[0])
        return following, fell

    @property
    def recent_return(self) -> float:
        return statistics.fmean(self._returns[-11:-1])


@kind("DQN", "return", "max", seeds=30, margin=0.1)
def dqn(boost: Boost) -> float:
    steps, start, every = 5000, 200, 4
    world, model = CartPole(), mlp(4, 64, 64, 2)
    target, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 2e-3)
    boost(model, optimizer, (steps - start) // every)
    memory = [torch.zeros(steps, *shape) for shape in ((4,), (), (4,), ())]
    for step in range(steps):
        state = world.state
        explores = torch.rand(()) < max(0.05, 1 - step / 1500)
        action = int(torch.randint(2, ()) if explores else model(state).argmax())
        for column, value in zip(memory, (state, action, *world.step(action)), strict=True):
            column[step] = value
        if step >= start and step % every == 0:
            states, actions, following, fell = sample(64, *(column[:step] for column in memory))
            with torch.no_grad():
                wanted = 1 + 0.99 * target(following).amax(1) * (1 - fell)
            values = model(states).gather(1, actions.long()[:, None])[:, 0]
            update(optimizer, F.mse_loss(values, wanted))
        if step % 100 == 0:
            target.load_state_dict(model.state_dict())
    return world.recent_return


class _Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = (mlp(4, 64, 64, n, activation=nn.Tanh) for n in (2, 1))

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(states), self.critic(states)[..., 0]


@kind("PPO", "return", "max", seeds=10)
def ppo(boost: Boost) -> float:
    rounds, length, epochs, size = 12, 256, 6, 64
    world, agent = CartPole(), _Agent()
    optimizer = torch.optim.Adam(agent.parameters(), 1e-3, eps=1e-5)
    boost(agent, optimizer, rounds * epochs * length // size)
    for _ in range(rounds):
        rows = []
        with torch.no_grad():
            for _ in range(length):
                state = world.state
                logits, value = agent(state)
                action = torch.multinomial(logits.softmax(0), 1)[0]
                fell = torch.tensor(world.step(int(action))[1])
                rows.append((state, action, logits.log_softmax(0)[action], value, fell))
            states, actions, old, values, fell = map(torch.stack, zip(*rows, strict=True))
            following = torch.cat([values[1:], agent(world.state)[1][None]])
        advantages = 1 + 0.98 * following * ~fell - values
        for step in reversed(range(length - 1)):
            advantages[step] += 0.98 * 0.9 * advantages[step + 1] * ~fell[step]
        returns = advantages + values
        advantages = (advantages - advantages.mean()) / advantages.std()
        for _ in range(epochs):
            for batch in torch.randperm(length).split(size):
                logits, value = agent(states[batch])
                policy, gain = Categorical(logits=logits), advantages[batch]
                ratio = (policy.log_prob(actions[batch]) - old[batch]).exp()
                surrogate = torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
                loss = 0.25 * F.mse_loss(value, returns[batch]) - surrogate
                update(optimizer, loss - 0.01 * policy.entropy().mean(), clip=0.5)
    return world.recent_return
