"""A continual learner tunes its own method once per task, and Ray refuses it.

It is too large, and it holds a TensorBoard writer and a progress bar. `Learner` knows nothing of
closure_probe. `main` shows the report, then tunes it inside `guard(repair=True)`.
Give `cuda` as the argument to run it on a GPU.
"""

import copy
import itertools
import logging
import sys
import tempfile
import time

import ray
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.hyperopt import HyperOptSearch
from resnet import resnet18
from tensorboardX import SummaryWriter
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import closure_probe as cp

TASKS, TRIALS, EPOCHS, STEPS = 2, 4, 2, 2
DEVICE = "cuda" if sys.argv[1:] == ["cuda"] else "cpu"
START = time.monotonic()
PATTERNS = torch.randn(2 * (TASKS + 1), 3, 32, 32, generator=torch.Generator().manual_seed(0))


def images_of(classes, count):
    """Each class is one pattern under noise."""
    labels = torch.tensor(classes)[torch.randint(len(classes), (count,))]
    images = PATTERNS[labels] + 0.5 * torch.randn(count, 3, 32, 32)
    return DataLoader(
        TensorDataset(images.to(DEVICE), labels.to(DEVICE)), batch_size=32, shuffle=True
    )


def say(text):
    print(f"[{time.monotonic() - START:3.0f} s] {text}", flush=True)


class Progress(tune.Callback):
    def on_trial_result(self, trials, trial, result, **info):
        number, epoch = trials.index(trial) + 1, result["training_iteration"]
        say(f"  trial {number} of {TRIALS}, epoch {epoch}: {result['accuracy']:.0%}")


class Learner:
    """Learns two new classes per task, with elastic weight consolidation and a little replay."""

    def __init__(self, logs):
        self.writer = SummaryWriter(logs)
        self.bar = tqdm(total=TASKS + 1, desc="Tasks learned", bar_format="{l_bar}{bar:20}|\n")
        self._network = resnet18(len(PATTERNS)).to(DEVICE)
        for module in self._network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0  # a running mean would not settle in so few steps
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
                optimizer.zero_grad()
                cross_entropy(self._network(images), labels).backward()
                self.consolidate(config["strength"])
                optimizer.step()
            yield self.accuracy()

    @torch.no_grad()
    def consolidate(self, strength):
        """Pull each weight towards its value after the last task, by how much it mattered there."""
        weights = dict(self._network.named_parameters())
        for name, fisher in self.fisher.items():
            weights[name].grad.addcmul_(fisher, weights[name] - self.mean[name], value=strength)

    @torch.no_grad()
    def accuracy(self):
        images, labels = self.test_loader.dataset.tensors
        return (self._network.eval()(images).argmax(1) == labels).float().mean().item()

    def learn(self, config):
        *_, accuracy = self.epochs(config)
        for name, weight in self._network.named_parameters():
            self.mean[name], self.fisher[name] = weight.detach().clone(), weight.grad**2
        self.writer.add_scalar("accuracy", accuracy, self.bar.n)
        self.bar.update()
        return accuracy

    def update_representation(self, config):
        """One trial. It trains a copy of the network, so that Tune can reuse its process."""
        learner = copy.copy(self)
        learner._network = copy.deepcopy(self._network)
        for accuracy in learner.epochs(config):
            tune.report({"accuracy": accuracy})

    def search(self):
        analysis = tune.run(
            tune.with_parameters(self.update_representation),
            config={"rate": tune.loguniform(2e-3, 2e-2), "strength": tune.loguniform(0.1, 100)},
            search_alg=HyperOptSearch(n_initial_points=2, random_state_seed=0),
            scheduler=ASHAScheduler(max_t=EPOCHS, reduction_factor=2),
            metric="accuracy",
            mode="max",
            num_samples=TRIALS,
            resources_per_trial={"cpu": 1, "gpu": 0.5 * (DEVICE == "cuda")},
            reuse_actors=True,
            callbacks=[Progress()],
            verbose=0,
        )
        return analysis.best_config


def main(logs):
    torch.manual_seed(0)
    learner = Learner(logs)
    say("Task 0: training a ResNet-18 on two classes.")
    learner.begin(0)
    learner.learn({"rate": 0.01, "strength": 0})

    print("\n=== What Ray would refuse ===\n", flush=True)
    learner.begin(1)
    try:
        with cp.guard(on_oversize="raise", repair=True):
            learner.search()
    except cp.ClosureTooLargeError as error:
        print(error)

    print("\n=== The same class, inside guard(repair=True) ===\n", flush=True)
    say("Starting Ray.")
    gpus = int(DEVICE == "cuda")
    ray.init(num_cpus=2, num_gpus=gpus, include_dashboard=False, logging_level=logging.ERROR)
    with cp.guard(repair=True):
        for task in range(1, TASKS + 1):
            say(f"Task {task}: searching.")
            learner.begin(task)
            best = learner.search()
            accuracy = learner.learn(best)
            say(
                f"Task {task}: rate {best['rate']:.3f} and strength {best['strength']:.1f} give "
                f"{accuracy:.0%} on {2 * task + 2} classes."
            )
    learner.writer.close()
    ray.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
