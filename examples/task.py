"""A task for `sooner compare`: a small ResNet on MNIST digits, scored by its validation loss."""

import itertools

import torch
import torch.nn.functional as F

from sooner.demo import data, training
from sooner.demo.resnet import ResNet


def task(boost, steps: int, seed: int) -> float:
    digits = data.load(None)
    torch.manual_seed(seed)
    model = ResNet((1, 1, 1), width=8, channels=1)
    optimizer = training.make_optimizer(model, rate=0.1)
    scheduler = training.make_scheduler(optimizer, steps)
    boost(model, optimizer)

    for x, y in itertools.islice(training.batches(digits.train, 64, seed), steps):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    with torch.no_grad():
        logits = model.eval()(training.to_inputs(digits.test.images))
    return F.cross_entropy(logits, digits.test.labels).item()
