"""`plan_search` against the traced peaks of whole trials, and on a space with six keys."""

import copy
import importlib
import logging
import random
import tempfile
import time

import ray
import torch
from harness import ROOT, in_new_process, table, verdict
from ray import tune
from ray.tune.search import BasicVariantGenerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import closure_probe as cp

CONFIGS, ITERATIONS = 3, 3


def searches():
    """They are local, so that workers need not import this file."""

    def mlp(config):
        width = config["width"]
        hidden = (m for _ in range(config["depth"]) for m in (nn.Linear(width, width), nn.ReLU()))
        model = nn.Sequential(nn.Linear(128, width), *hidden, nn.Linear(width, 10))
        optimizer = getattr(torch.optim, config["optimizer"])(model.parameters(), config["rate"])
        held_out, best = torch.rand(4096, 128), None
        rows = DataLoader(torch.rand(1, 128).expand(8192, 128), config["batch"])
        while True:
            for batch in rows:
                step(model(batch).square().mean(), optimizer)
            with torch.no_grad():
                loss = model(held_out).mean().item()
            best = copy.deepcopy(model)
            tune.report({"loss": loss, "layers": len(best)})

    def step(loss, optimizer):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def padded(config):
        draw, width = random.Random(0), config["width"]
        texts = [[1] * min(int(draw.lognormvariate(3, 0.6)) + 1, 200) for _ in range(600)]
        model = nn.Sequential(nn.Embedding(100, width), nn.Linear(width, width), nn.GELU())
        optimizer = torch.optim.Adam(model.parameters())

        def collate(batch):
            return nn.utils.rnn.pad_sequence(list(map(torch.tensor, batch)), batch_first=True)

        while True:
            for batch in DataLoader(texts, config["batch"], shuffle=True, collate_fn=collate):
                step(model(batch).mean(), optimizer)
            tune.report({})

    def gathering(config):
        model = nn.Sequential(nn.Linear(64, config["width"]), nn.ReLU())
        optimizer = torch.optim.SGD(model.parameters())
        rows = DataLoader(torch.rand(1, 64).expand(8192, 64), 64)
        for batch in rows:
            step(model(batch).mean(), optimizer)
        with torch.no_grad():
            return {"mean": torch.cat([model(batch) for batch in rows]).mean().item()}

    def distributed(config):
        import ray.train.torch

        def loop():
            layers = (nn.Linear(config["width"], config["width"]) for _ in range(3))
            model = ray.train.torch.prepare_model(nn.Sequential(*layers))
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(3):
                step(model(torch.rand(256, config["width"])).mean(), optimizer)
                ray.train.report({})

        scaling = ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5})
        ray.train.torch.TorchTrainer(loop, scaling_config=scaling).fit()

    def resnet(config):
        import lightning

        class Block(nn.Sequential):
            def forward(self, x):
                return (x + super().forward(x)).relu()

        class Model(lightning.LightningModule):
            def __init__(self, width):
                super().__init__()

                def unit(inputs, stride=1):
                    return nn.Conv2d(inputs, width, 3, stride, 1), nn.BatchNorm2d(width)

                blocks = (Block(*unit(width), nn.ReLU(), *unit(width)) for _ in range(4))
                pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
                self.net = nn.Sequential(*unit(3, 2), *blocks, *pooled)

            def training_step(self, batch):
                return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

            def validation_step(self, batch):
                self.net(batch[0])

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), config["rate"])

        rows = TensorDataset(torch.rand(1024, 3, 32, 32), torch.zeros(1024, dtype=torch.long))
        trainer = lightning.Trainer(max_epochs=2, barebones=True)
        loaders = DataLoader(rows, config["batch"]), DataLoader(rows, 200)
        trainer.fit(Model(config["width"]), *loaders)

    def bert(config):
        import transformers

        width = config["model"]["width"]
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
        sizes["num_hidden_layers"] = config.get("layers", 2)
        sizes["intermediate_size"] = config.get("inner", 4 * width)
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=2000, **sizes))
        kind = getattr(torch.optim, config.get("optimizer", "AdamW"))
        optimizer = kind(model.parameters(), config["rate"])
        while True:
            ids = torch.randint(2000, (config["batch"], config["length"]))
            step(model(input_ids=ids, labels=ids).loss, optimizer)
            tune.report({})

    rate, widths = {"rate": tune.loguniform(1e-5, 1e-2)}, {"width": tune.choice([256, 512, 1024])}
    of_bert = {"model": {"width": tune.choice([64, 128, 256])}, **rate}
    of_bert |= {"batch": tune.choice([8, 16, 32]), "length": tune.choice([32, 64, 128])}
    return {
        "MLP with validation and a best copy": (
            mlp,
            {"width": tune.randint(128, 1025), "depth": tune.randint(1, 7), **rate}
            | {"batch": tune.lograndint(32, 2048), "optimizer": tune.choice(["SGD", "Adam"])},
        ),
        "Padded batches": (padded, {**widths, "batch": tune.choice([16, 64])}),
        "Gathered predictions": (gathering, widths),
        "Train with DDP, inside Tune": (distributed, widths),
        "ResNet under Lightning": (
            resnet,
            {"width": tune.choice([16, 32]), "batch": tune.choice([16, 64]), **rate},
        ),
        "BERT, with six keys": (
            bert,
            of_bert
            | {"layers": tune.choice([2, 4, 6]), "inner": tune.choice([256, 1024])}
            | {"optimizer": tune.choice(["SGD", "AdamW"])},
        ),
    }


def rays_example(name):
    """The trainable of one of Ray's examples, with the example's own space."""
    module, _, attribute = name.partition(":")
    example = importlib.import_module(f"ray.tune.examples.{module}")
    space = {"lr": tune.uniform(0.001, 0.1), "momentum": tune.uniform(0.1, 0.9)}
    if "cifar" in name:
        widths = tune.choice([2**n for n in range(2, 9)])
        space |= {
            "l1": widths,
            "l2": widths,
            "batch_size": tune.choice([2, 4, 8, 16]),
            "smoke_test": True,
        }
    if "dcgan" in name:
        space |= {"mnist_model_ref": ray.put(example.Net().eval()), "checkpoint_interval": 5}
    return getattr(example, attribute), space


EXAMPLES = [
    "mnist_pytorch:train_mnist",
    "mnist_pytorch_trainable:TrainMNIST",
    "pbt_convnet_example:PytorchTrainable",
    "pbt_convnet_function_example:train_convnet",
    "cifar10_pytorch:train_cifar",
    "pbt_dcgan_mnist.pbt_dcgan_mnist_func:dcgan_train",
]


def sampled(space):
    if type(space) is dict:
        return {name: sampled(value) for name, value in space.items()}
    return space.sample() if hasattr(space, "sample") else space


def figures(name):
    import numpy as np

    logging.disable(logging.WARNING)
    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    np.random.seed(0), random.seed(0)
    trainable, space = rays_example(name) if name in EXAMPLES else searches()[name]
    start = time.perf_counter()
    plan = cp.plan_search(trainable, space)
    seconds = time.perf_counter() - start
    points = [sampled(space) for _ in range(CONFIGS if plan.keys else 1)]
    searcher = BasicVariantGenerator(
        [{k: v for k, v in p.items() if v is not space[k]} for p in points], max_concurrent=1
    )
    with tempfile.TemporaryDirectory() as folder, cp.guard(trace_memory=True) as guard:
        options = {"verbose": 0, "storage_path": folder, "stop": {"training_iteration": ITERATIONS}}
        tune.run(trainable, config=space, search_alg=searcher, num_samples=len(points), **options)
    errors = [plan.total_bytes(trial.config) / trial.peak_bytes - 1 for trial in guard.trials]
    return max(errors, key=abs), seconds, plan.doubt


def run():
    rows, doubts = [], 0
    stand_ins = {"PYTHONPATH": str(ROOT / "benchmarks" / "stand_ins")}
    for name in (*EXAMPLES, *searches()):
        error, seconds, doubt = in_new_process(
            figures, name, env=stand_ins if name in EXAMPLES else {}
        )
        print(name, f"{error:+.1%}", doubt, flush=True)
        doubts += bool(doubt)
        is_right = bool(doubt) or abs(error) <= 0.1
        target = verdict(
            "10% or one of three doubts, in 120 s", is_right and doubts <= 3 and seconds <= 120
        )
        title = f"Ray's `{name.partition(':')[0].rpartition('.')[2]}`" if name in EXAMPLES else name
        rows.append([title, f"{error:+.1%}", "Yes" if doubt else "No", f"{seconds:.0f} s", target])
    return {"searches": table(["Search", "Largest error", "Doubted", "Planning", "Target"], rows)}
