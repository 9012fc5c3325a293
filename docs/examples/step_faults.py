"""Three ways for a training step to need far more memory than it should, each with its repair."""

import torch
from torch import nn

import closure_probe as cp


def temporaries(size, *, repaired=False):
    decoder = nn.Linear(16, 256)
    codes, y = torch.randn(size, 1024, 16), torch.rand(size, 1024, 256)

    def step():
        x = decoder(codes)
        if repaired:
            loss = nn.functional.binary_cross_entropy_with_logits(x, y)
        else:
            loss = -(y * x.sigmoid().log() + (1 - y) * (1 - x.sigmoid()).log()).mean()
        loss.backward()
        return loss.item()

    return step


def mask_indexing(size, *, repaired=False):
    convolution, images = nn.Conv2d(3, 16, 3, padding=1), torch.rand(size, 3, 128, 128)
    nn.init.constant_(convolution.bias, 3)

    def step():
        x = convolution(images)
        if repaired:
            x = torch.where(x > 1, x * 0.1, x)
        else:
            x[x > 1] *= 0.1
        loss = x.mean()
        loss.backward()
        return loss.item()

    return step


def retained_graph(size, *, repaired=False):
    rnn, chunks = nn.GRU(32, 128, batch_first=True), torch.randn(10, size, 64, 32)

    def step():
        states = []
        for chunk in chunks:
            state = rnn(chunk)[1]
            states.append(state.detach() if repaired else state)
            del state
        return torch.stack(states).mean().item()

    return step


if __name__ == "__main__":
    for make_step in (temporaries, mask_indexing, retained_graph):
        faulty, repaired = (cp.trace_memory(make_step(8, repaired=r)) for r in (False, True))
        faulty()
        repaired()
        print(
            f"{faulty.trace}\nRepaired, the peak is {repaired.trace.peak_bytes / 2**20:.1f} MiB.\n"
        )
    print(cp.predict_memory(mask_indexing, size=512))
