"""MNIST digits under Lightning: python examples/with_lightning.py"""

import digits
import lightning
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from sooner.integrations import LightningCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = digits.network()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


torch.manual_seed(0)
model, boost = Classifier(), LightningCallback("fast")
trainer = lightning.Trainer(
    max_epochs=2, callbacks=[boost], logger=False, enable_checkpointing=False
)
trainer.fit(model, DataLoader(digits.train_set(), 64, shuffle=True))

print(boost.run.report())
digits.print_accuracy(model.network)
