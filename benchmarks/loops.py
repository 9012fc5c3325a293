"""Predictions on twenty varied models and loops, each against a trace at the full size."""

import torch
import torch.nn.functional as F
import transformers as hf
from harness import MIB, in_new_process, table, verdict
from resnet import resnet18
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import closure_probe as cp


def training(build, inputs, pieces=lambda x: [x], run=lambda model, x: model(x), **options):
    def make_step(size):
        model, batch = build(), inputs(*size) if type(size) is tuple else inputs(size)
        optimizer = options.get("optimizer", torch.optim.AdamW)(model.parameters())

        def step():
            for piece in pieces(batch):
                run(model, piece).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return make_step


def mlp():
    return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(64, 64), nn.GELU())))


def rows(batch):
    return torch.rand(batch, 256, 64)


def images(batch, side=32):
    return torch.rand(batch, 3, side, side)


def tokens(batch, length=64):
    return torch.randint(200, (batch, length))


def language(cls, config, **sizes):
    def build():
        return cls(config(vocab_size=200, use_cache=False, **sizes))

    return training(build, tokens, run=lambda model, ids: model(input_ids=ids, labels=ids).loss)


def encoder():
    return nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)


def mixed(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x)


def inference(batch):
    model, x = mlp().eval(), rows(batch)
    return torch.no_grad()(lambda: model(x).mean())


def experts(model, x):
    return model(x[x[..., 0] > 0.5]).sum() + model(x[x[..., 0] <= 0.5]).sum()


def contrast(model, x):
    features = F.normalize(model(x[:, 0]))
    return (features @ features.T).logsumexp(1)


def conv(*layers):
    return lambda: nn.Sequential(*(make() for make in layers))


SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
CASES = {
    "MLP": (training(mlp, rows), 256),
    "MLP with SGD": (training(mlp, rows, optimizer=torch.optim.SGD), 100),
    "Inference": (inference, 512),
    "Autocast": (training(mlp, rows, run=mixed), 128),
    "Four micro-batches": (training(mlp, rows, lambda x: x.chunk(4)), 64),
    "Sixteen micro-batches": (training(mlp, rows, lambda x: x.chunk(16)), 512),
    "Micro-batches of 24": (training(mlp, rows, lambda x: x.split(24)), 256),
    "Micro-batches of 2": (training(mlp, rows, lambda x: x.split(2)), 64),
    "Checkpointed": (
        training(mlp, rows, run=lambda m, x: checkpoint_sequential(m, 4, x, use_reentrant=False)),
        256,
    ),
    "Routed by its data": (training(mlp, rows, run=experts), 128),
    "Top 20 of a batch": (training(mlp, rows, run=lambda m, x: m(x[:20])), 128),
    "Contrastive loss": (training(mlp, lambda n: torch.rand(n, 1, 64), run=contrast), 4096),
    "ResNet-18": (training(resnet18, images), 128),
    "Patches, by batch and side": (
        training(conv(lambda: nn.Conv2d(3, 64, 16, 16), nn.GELU), images),
        (32, 224),
    ),
    "Batch norm": (
        training(
            conv(lambda: nn.Linear(64, 64), lambda: nn.BatchNorm1d(64)), lambda n: torch.rand(n, 64)
        ),
        48,
    ),
    "GRU": (
        training(lambda: nn.GRU(64, 64), rows, run=lambda m, x: m(x[:, :32].transpose(0, 1))[0]),
        256,
    ),
    "Encoder, by batch and length": (
        training(encoder, lambda n, k: torch.rand(n, k, 64)),
        (16, 512),
    ),
    "Llama": (
        language(hf.LlamaForCausalLM, hf.LlamaConfig, intermediate_size=128, **SMALL),
        (32, 256),
    ),
    "GPT-2": (language(hf.GPT2LMHeadModel, hf.GPT2Config, **SMALL), 128),
    "BERT": (language(hf.BertForMaskedLM, hf.BertConfig, intermediate_size=128, **SMALL), 128),
}


def figures():
    found = {}
    for name, (make_step, size) in CASES.items():
        prediction = cp.predict_memory(make_step, size)
        with cp.trace_memory() as truth:
            step = make_step(size)
            step(), step()
        del step
        found[name] = truth.peak_bytes, prediction.total_bytes, prediction.doubt
    return found


def run():
    found = in_new_process(figures)
    for name, (real, predicted, doubt) in found.items():
        print(f"{name}: {real / MIB:.1f} MiB, {predicted / real - 1:+.1%} {doubt}")
    errors = [abs(predicted / real - 1) for real, predicted, doubt in found.values() if not doubt]
    doubted = [name for name, (*_, doubt) in found.items() if doubt]
    rows = [
        ["Largest error without a doubt", f"{max(errors):.1%}", verdict("5%", max(errors) <= 0.05)],
        ["Doubted", "; ".join(doubted) or "None", verdict("4", len(doubted) <= 4)],
    ]
    return {"loops": table([f"Of {len(found)} predictions", "Result", "Target"], rows)}
