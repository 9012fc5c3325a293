"""Whole training runs of real models: what is predicted, what fits, and what tracing costs."""

import gc
import statistics

import peft
import torch
from harness import MIB, seconds, table, verdict
from resnet import resnet18
from steps import allocators_peak, profiled, traced
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoModelForCausalLM

import closure_probe as cp


def training(model, optimizer, loss):
    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    step.parts = model, optimizer
    return step


def resnet(batch):
    model, images, labels = resnet18(), torch.randn(batch, 3, 128, 128), torch.randint(10, (batch,))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return training(model, optimizer, lambda: nn.functional.cross_entropy(model(images), labels))


def distilgpt2(size, adapt=lambda model: model):
    model = adapt(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")).train()
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    ids = torch.randint(model.config.vocab_size, size)
    return training(model, optimizer, lambda: model(input_ids=ids, labels=ids).loss)


def with_lora(size):
    config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return distilgpt2(size, lambda model: peft.get_peft_model(model, config))


MODELS = {  # each with a size to predict, a size to time, and a budget
    "ResNet-18, SGD with momentum": (resnet, 128, 32, 768 * MIB),
    "distilgpt2, AdamW": (distilgpt2, (40, 128), (4, 128), 4096 * MIB),
    "distilgpt2, LoRA": (with_lora, (40, 128), (4, 128), 3072 * MIB),
}


def real_total(make, size):
    def whole():
        step = make(size)
        step()
        step()

    gc.collect()
    return allocators_peak(whole)


def tracked(step, steps=1):
    tracker = MemTracker()
    tracker.track_external(*step.parts)
    with tracker:
        for _ in range(steps):
            step()
            tracker.reset_mod_stats()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def peers_error(make, size, real):
    try:
        return f"{tracked(make(size), steps=2) / real - 1:+.1%}"
    except RuntimeError:  # it hooks the gradients of frozen weights too
        return "refuses"


def total(name, make, size, predicted):
    real = real_total(make, size)
    error = predicted.total_bytes / real - 1
    return [
        *(name, max(predicted.measured), size, f"{real / MIB:,.0f} MiB", f"{error:+.1%}"),
        peers_error(make, size, real),
        verdict("Within 5%, reliable", abs(error) < 0.05 and predicted.reliable),
    ]


def largest(name, make, size, predicted, budget):
    def needs(first):
        return real_total(make, (first, *size[1:]) if type(size) is tuple else first)

    answer = predicted.largest_size_within(budget)
    beyond = answer * 10 // 9 + 1
    used, over = needs(answer), needs(beyond)
    return [
        *(name, f"{budget / MIB:,.0f} MiB", answer, f"{used / MIB:,.0f} MiB"),
        f"{over / MIB:,.0f} MiB at {beyond}",
        verdict("Fits, and a tenth more does not", used <= budget < over),
    ]


def slowdown(name, make, size):
    step = make(size)
    step()
    ways = [step, lambda: traced(step), lambda: profiled(step)]
    if peers_error(make, size, 1) != "refuses":
        ways.append(lambda: tracked(step))
    rounds = [[seconds(way, repeats=1) for way in ways] for _ in range(7)]
    plain, *others = map(statistics.median, zip(*rounds, strict=True))
    ratios = [*(f"{each / plain:.2f}" for each in others), "refuses"][:3]
    return [name, size, f"{plain:.2f} s", *ratios, verdict("At most 1.3", others[0] <= plain * 1.3)]


def run():
    totals, sizes, speeds = [], [], []
    for name, (make, size, timed, budget) in MODELS.items():
        speeds.append(slowdown(name, make, timed))
        predicted = cp.predict_memory(make, size)
        totals.append(total(name, make, size, predicted))
        sizes.append(largest(name, make, size, predicted, budget))
    peers = ["torch.profiler", "MemTracker"]
    return {
        "totals": table(
            ["Training", "Largest run", "Size", "Real", "`total_bytes`", peers[1], "Target"], totals
        ),
        "largest-sizes": table(
            ["Training", "Budget", "Answer", "It really needs", "A tenth more", "Target"], sizes
        ),
        "training-speed": table(
            ["Training", "Size", "Untraced", "`trace_memory`", *peers, "Target"], speeds
        ),
    }
