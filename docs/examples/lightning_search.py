"""A Lightning module and data module, built once and tuned from a closure. Needs `lightning`."""

import lightning
import ray
import torch
from ray import tune
from torch.utils.data import DataLoader, TensorDataset, random_split

import closure_probe as cp


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.rate = 0.0
        self.net = torch.nn.Sequential(torch.nn.Linear(1024, 2048), torch.nn.Linear(2048, 1))

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


class Readings(lightning.LightningDataModule):
    def __init__(self):
        super().__init__()
        features = torch.randn(26_000, 1024)
        rows = TensorDataset(features, features.mean(1, keepdim=True))
        self.train_rows, self.val_rows = random_split(rows, [0.99, 0.01])

    def train_dataloader(self):
        return DataLoader(self.train_rows, batch_size=64)

    def val_dataloader(self):
        return DataLoader(self.val_rows, batch_size=64)


def search():
    model, data = Regressor(), Readings()

    def train(config):
        model.rate = config["rate"]
        trainer = lightning.Trainer(
            max_steps=10, logger=False, enable_checkpointing=False, enable_progress_bar=False
        )
        trainer.fit(model, data)
        return trainer.validate(model, data, verbose=False)[0]

    config = {"rate": tune.grid_search([0.001, 0.01])}
    return tune.run(train, config=config, metric="loss", mode="min", verbose=0).best_result


if __name__ == "__main__":
    with cp.guard() as guard:
        ray.init(num_cpus=2, include_dashboard=False)
        print(f"Best loss: {search()['loss']:.3f}")
        print(guard.reports[0])
        ray.shutdown()
