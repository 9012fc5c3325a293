"""A continual learner tunes its own method once per task, and is too large for Ray.

`Learner` knows nothing of closure_probe. `main` shows the report, then tunes it inside `guard()`.
"""

import itertools
import logging

import ray
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.hyperopt import HyperOptSearch
from resnet import resnet18
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import closure_probe as cp

TASKS, EPOCHS, STEPS = 3, 3, 6
PATTERNS = torch.randn(2 * (TASKS + 1), 3, 32, 32, generator=torch.Generator().manual_seed(0))


def images_of(classes, count):
    """Each class is one pattern under heavy noise."""
    labels = torch.tensor(classes)[torch.randint(len(classes), (count,))]
    images = PATTERNS[labels] + 1.5 * torch.randn(count, 3, 32, 32)
    return DataLoader(TensorDataset(images, labels), batch_size=32, shuffle=True)


class Learner:
    """Learns two new classes per task, with elastic weight consolidation and a little replay."""

    def __init__(self):
        self._network = resnet18(len(PATTERNS))
        self.fisher, self.mean = {}, {}

    def begin(self, task):
        new, seen = [2 * task, 2 * task + 1], list(range(2 * task + 2))
        self.train_loader = images_of(new, 1400)
        self.replay_loader = images_of(seen, 320)
        self.test_loader = images_of(seen, 256)

    def epochs(self, config):
        """Train the network in place, and yield its accuracy on all classes so far."""
        optimizer = torch.optim.SGD(self._network.parameters(), config["rate"], momentum=0.5)
        for _ in range(EPOCHS):
            self._network.train()
            for batches in itertools.islice(
                zip(self.train_loader, self.replay_loader, strict=False), STEPS
            ):
                images, labels = map(torch.cat, zip(*batches, strict=True))
                loss = cross_entropy(self._network(images), labels)
                optimizer.zero_grad()
                (loss + config["strength"] * self.penalty()).backward()
                optimizer.step()
            yield self.accuracy()

    def penalty(self):
        weights = dict(self._network.named_parameters())
        return sum((f * (weights[n] - self.mean[n]) ** 2).sum() for n, f in self.fisher.items())

    @torch.no_grad()
    def accuracy(self):
        images, labels = self.test_loader.dataset.tensors
        return (self._network.eval()(images).argmax(1) == labels).float().mean().item()

    def learn(self, config):
        *_, accuracy = self.epochs(config)
        for name, weight in self._network.named_parameters():
            self.mean[name], self.fisher[name] = weight.detach().clone(), weight.grad**2
        return accuracy

    def update_representation(self, config):
        for accuracy in self.epochs(config):
            tune.report({"accuracy": accuracy})

    def search(self):
        analysis = tune.run(
            tune.with_parameters(self.update_representation),
            config={"rate": tune.loguniform(2e-3, 5e-2), "strength": tune.loguniform(0.1, 100)},
            search_alg=HyperOptSearch(n_initial_points=2, random_state_seed=0),
            scheduler=ASHAScheduler(max_t=EPOCHS, reduction_factor=2),
            metric="accuracy",
            mode="max",
            num_samples=4,
            verbose=0,
        )
        return analysis.best_config


def main():
    ray.init(num_cpus=2, include_dashboard=False, logging_level=logging.ERROR)
    torch.manual_seed(0)
    learner = Learner()
    learner.begin(0)
    learner.learn({"rate": 0.02, "strength": 0})

    print("\n=== What Ray would refuse ===\n", flush=True)
    learner.begin(1)
    try:
        with cp.guard(on_oversize="raise"):
            learner.search()
    except cp.ClosureTooLargeError as error:
        print(error)

    print("\n=== The same class, inside guard() ===\n", flush=True)
    with cp.guard():
        for task in range(1, TASKS + 1):
            learner.begin(task)
            best = learner.search()
            print(
                f"Task {task}: rate {best['rate']:.3f} and strength {best['strength']:.1f} give "
                f"{learner.learn(best):.0%} on {2 * task + 2} classes.",
                flush=True,
            )
    ray.shutdown()


if __name__ == "__main__":
    main()
