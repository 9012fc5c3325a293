"""Each finding of a step: its fix is applied, and saves what was promised."""

import functools
import io
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import MIB
from resnet import resnet18
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import closure_probe as cp
from closure_probe.capture.sizing import collector
from closure_probe.step.recording.places import source_at

CASES = {}


def case(code, words="", blamed=""):
    """The function is run with the fault and then repaired."""
    return lambda run: CASES.setdefault(run.__name__, (run, code, words, blamed))[0]


def mlp(width=64, depth=8):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.GELU())))


@case("piled-up", "history['outputs'] holds 20 tensors")
def list_in_a_dict(repaired):
    model, history = nn.Linear(64, 1024), {"outputs": []}
    with torch.no_grad():
        for _ in range(20):
            output = model(torch.ones(256, 64))
            history["outputs"].append(output.mean().item() if repaired else output)


@case("piled-up", "log holds")
def rows_that_are_cleared_before_the_end(repaired):
    log = []
    for step in range(24):
        picture = torch.rand(256, 200 + step)
        log.append({"step": step, "picture": picture.mean() if repaired else picture})
    log.clear()


@case("piled-up", "recorder.seen holds")
def hook(repaired):
    class Recorder:
        def __init__(self):
            self.seen = []

        def __call__(self, _module, _inputs, output):
            self.seen.append(output.detach().mean() if repaired else output.detach())

    model, recorder = mlp(depth=2), Recorder()
    model[1].register_forward_hook(recorder)
    for _ in range(20):
        model(torch.ones(1024, 64)).sum().backward()


@case("piled-up", "outputs holds 72 tensors from 12 passes")
def hooks_that_do_not_detach(repaired):
    model, outputs = mlp(depth=6), {n: [] for n in range(1, 12, 2)}
    for n in () if repaired else outputs:
        model[n].register_forward_hook(lambda _m, _i, output, n=n: outputs[n].append(output))
    for _ in range(12):
        model(torch.ones(1024, 64)).sum().backward()


@case("piled-up", "store holds 24 outputs of hooked modules")
def hooks_on_every_layer_of_one_pass(repaired):
    model, store = mlp(depth=12), {}
    for layer in () if repaired else model:
        layer.register_forward_hook(lambda module, _, output: store.update({module: output}))
    with torch.no_grad():
        model(torch.ones(1024, 64))


@case("retained-graph", "total holds the graphs", "total += ")
def running_loss_that_keeps_inputs_and_their_gradients(repaired):
    model, total = mlp(depth=3), 0
    for _ in range(20):
        inputs = torch.ones(1024, 64, requires_grad=True)
        (loss := model(inputs).sum()).backward()
        total += loss.item() if repaired else loss


@case("retained-graph", "meter.sum holds the graphs of", "self.sum += ")
def average_meter_over_large_batches(repaired):
    class Meter:
        sum = 0

        def update(self, value, count):
            self.sum += value * count

    model, meter = mlp(depth=1), Meter()
    for _ in range(10):
        batch = torch.ones(1024, 64)
        meter.update(model(batch).mean().item() if repaired else model(batch).mean(), 1024)


@case("gathered-predictions", "Joining them")
def list_and_cat(repaired):
    model, predictions = nn.Linear(16, 500), []
    with torch.no_grad():
        for batch in torch.ones(16, 256, 16):
            predictions.append(model(batch).argmax(-1) if repaired else model(batch))
    torch.cat(predictions)


@case("gathered-predictions")
def ever_longer_tensor(repaired):
    model, seen = nn.Linear(16, 500), torch.empty(0)
    with torch.no_grad():
        for batch in torch.ones(16, 256, 16):
            seen = torch.cat([seen, model(batch).argmax(-1) if repaired else model(batch)])


@case("retained-graph", "total holds the graphs", "total += ")
def running_loss_of_an_evaluation(repaired):
    model, total = mlp(), 0
    for _ in range(12):
        loss = model(torch.ones(512, 64)).square().mean()
        total += loss.item() if repaired else loss
        del loss


@case("retained-graph", "meter['loss'] holds the graphs", 'meter["loss"] = ')
def running_average_of_bare_operators(repaired):
    weight, meter = torch.ones(64, 64, requires_grad=True), {"loss": 0}
    for _ in range(12):
        hidden = torch.ones(2048, 64) @ weight
        loss = hidden.square().mean()
        meter["loss"] = 0.9 * meter["loss"] + 0.1 * (loss.detach() if repaired else loss)
        del hidden, loss


@case("retained-graph", "losses holds the graphs")
def list_of_losses(repaired):
    model, losses = mlp(), []
    for _ in range(12):
        loss = model(torch.ones(512, 64)).square().mean()
        losses.append(loss.item() if repaired else loss)
        del loss


@case("copied-view", "reshape() copies", "pairs = ")
def expanded_and_reshaped(repaired):
    x, weights = torch.ones(256, 64), torch.ones(64)
    if repaired:
        return (x @ weights).expand(256, 256).sum()
    pairs = x.expand(256, 256, 64).reshape(-1, 64)
    return (pairs @ weights).sum()


@case("copied-view", "contiguous() copies", "windows = ")
def overlapping_windows(repaired):
    view = torch.ones(20_000).unfold(0, 128, 1)
    windows = view if repaired else view.contiguous()
    return windows.amax(-1)


@case("large-logits", "vocabulary of 4,000")
def logits_in_training(repaired):
    body, head = nn.Sequential(nn.Embedding(4000, 16), mlp(16, 1)), nn.Linear(16, 4000)
    ids = torch.randint(4000, (1024,))

    def loss(hidden, labels):
        return F.cross_entropy(head(hidden), labels, reduction="sum")

    if repaired:
        chunks = zip(body(ids).chunk(8), ids.chunk(8), strict=True)
        sum(checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks).backward()
    else:
        loss(body(ids), ids).backward()


@case("large-logits", "logits_to_keep")
def logits_of_which_only_the_last_are_used(repaired):
    body, head = nn.Sequential(nn.Embedding(4000, 16), mlp(16, 1)), nn.Linear(16, 4000)
    with torch.no_grad():
        hidden = body(torch.randint(4000, (8, 128)))
        return head(hidden[:, -1]) if repaired else head(hidden)[:, -1]


@case("large-logits", "vocabulary of 16,000")
def logits_beside_layers_as_wide_as_the_table_of_positions(repaired):
    body = nn.Sequential(nn.Embedding(16_000, 8), nn.Linear(8, 1024), nn.Linear(1024, 8))
    body.extend([nn.Linear(8, 1024), nn.Linear(1024, 8)])
    body[0].positions, head = nn.Embedding(1024, 8), nn.Linear(8, 16_000)
    with torch.no_grad():
        hidden = body(torch.randint(16_000, (2, 128)))
        return head(hidden[:, -1]) if repaired else head(hidden)[:, -1]


@case("attention-matrix", "(2, 4, 256, 256)")
def attention_by_hand(repaired):
    q, k, v = (torch.ones(2, 4, 256, 16, requires_grad=True) for _ in range(3))
    if repaired:
        F.scaled_dot_product_attention(q, k, v).sum().backward()
    else:
        ((q @ k.mT / 4).softmax(-1) @ v).sum().backward()


@case("attention-matrix", "need_weights=False")
def attention_that_returns_its_weights(repaired):
    layer, x = nn.MultiheadAttention(32, 4, batch_first=True), torch.ones(2, 384, 32)
    layer(x, x, x, need_weights=not repaired)[0].sum().backward()


def encoder(dropout=0.0):
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout, batch_first=True)
    return nn.TransformerEncoder(layer, 6)


def train(model, inputs, forward=None, optimizer=torch.optim.AdamW, parts=1):
    optimizer = optimizer(model.parameters())
    for _ in range(2):
        for part in inputs.chunk(parts):
            (forward or model)(part).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@case("consider-fused-attention", "dropout")
def attention_with_dropout(repaired):
    model = encoder()
    for layer in model.layers:
        layer.self_attn.dropout = 0 if repaired else 0.1
    train(model, torch.ones(2, 192, 64))


@case("consider-checkpointing", "TransformerEncoder.layers[*]")
def checkpointed_layers(repaired):
    def forward(x):
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    train(model := encoder(), torch.ones(32, 48, 64), repaired and forward)


@case("consider-checkpointing", "checkpoint_sequential(Sequential, 5, x")
def checkpointed_segments(repaired):
    model = mlp(depth=12)
    forward = functools.partial(checkpoint_sequential, model, 5, use_reentrant=False)
    train(model, torch.ones(4096, 64), repaired and forward)


@case("consider-checkpointing", "Sequential.stem[*], Sequential.layer1[*], ")
def checkpointed_resnet(repaired):
    def forward(x):
        for stage in model:
            for layer in stage:
                x = checkpoint(layer, x, use_reentrant=False)
        return x

    train(model := resnet18(), torch.ones(48, 3, 96, 96), repaired and forward, torch.optim.SGD)


@case("consider-accumulation")
def accumulated_gradients(repaired):
    train(encoder(), torch.ones(32, 48, 64), parts=4 if repaired else 1)


def autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model(x)


@case("consider-bfloat16", "autocast")
def autocast_mlp(repaired):
    train(model := mlp(), torch.ones(4096, 64), repaired and functools.partial(autocast, model))


@case("consider-bfloat16", "autocast")
def autocast_transformer(repaired):
    model = encoder()
    train(model, torch.ones(32, 48, 64), repaired and functools.partial(autocast, model))


@case("consider-bfloat16", "The weights take")
def half_weights(repaired):
    dtype = torch.bfloat16 if repaired else torch.float32
    model = nn.Sequential(*(nn.Linear(512, 512, dtype=dtype) for _ in range(12)))
    with torch.no_grad():
        model(torch.ones(2, 512, dtype=dtype))


@case("consider-lighter-optimizer", "Adafactor")
def lighter_optimizer(repaired):
    optimizer = torch.optim.Adafactor if repaired else torch.optim.AdamW
    train(mlp(256), torch.ones(2, 256), optimizer=optimizer)


def traced(run, *args):
    with cp.trace_memory() as trace:
        run(*args)
    return trace


@case("unused-graph", "torch.no_grad()", "scores.append(model")
def validation(repaired):
    model, scores = mlp().eval(), []
    with torch.set_grad_enabled(not repaired):
        for _ in range(4):
            scores.append(model(torch.ones(2048, 64)).mean().item())


@case("consider-no-grad", "unless one follows")
def forward_alone(repaired):
    model = mlp()
    with torch.set_grad_enabled(not repaired):
        model(torch.ones(2048, 64))


@case("pinning-view", "Each pass adds 1.0 MiB")
def kept_first_tokens(repaired):
    model, kept = nn.Linear(64, 64), []
    with torch.no_grad():
        for _ in range(100):
            first = model(torch.ones(32, 128, 64))[:, 0]
            kept.append(first.clone() if repaired else first)


@case("pinning-view", "rows holds a view of 512.0 KiB")
def one_slice_of_a_table(repaired):
    rows = torch.rand(2**15, 64)[:2048]
    rows = rows.clone() if repaired else rows
    mlp()(rows).sum().backward()


@case("reduced-broadcast", "torch.cdist")
def pairwise_distances(repaired):
    a, b = torch.rand(4, 128, 64, requires_grad=True), torch.rand(4, 128, 64)
    if repaired:
        cost = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
    else:
        differences = a[:, :, None] - b[:, None]
        cost = differences.square().sum(-1).sqrt()
    cost.mean().backward()


@case("reduced-broadcast", "torch.cdist", "(a - b).norm")
def distances_between_expanded_points(repaired):
    a, b = torch.rand(512, 4), torch.rand(512, 4)
    if repaired:
        torch.cdist(a, b)
    else:
        a, b = a[:, None].expand(-1, 512, -1), b.expand(512, -1, -1)
        (a - b).norm(dim=-1)


@case("reduced-broadcast", "into 8 chunks", "pairs = ")
def pairs_that_a_layer_scores(repaired):
    words, activation, score = torch.rand(128, 64), nn.Tanh(), nn.Linear(64, 1)

    def scores(part):
        pairs = activation(part[:, None] + words)
        return score(pairs)

    with torch.no_grad():
        torch.cat([scores(part) for part in words.chunk(8 if repaired else 1)])


@case("reduced-broadcast", "checkpoint")
def additive_attention_in_training(repaired):
    words, score = torch.rand(128, 64, requires_grad=True), nn.Linear(64, 1)

    def scores(part):
        return score(torch.tanh(part[:, None] + words))

    if repaired:
        parts = [checkpoint(scores, part, use_reentrant=False) for part in words.chunk(8)]
    (torch.cat(parts) if repaired else scores(words)).sum().backward()


@case("inactive-checkpointing", "model.train()")
def checkpointing_in_eval(repaired):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(mlp(depth=3) for _ in range(8))
            self.gradient_checkpointing = True

        def forward(self, x):
            for block in self.blocks:
                is_on = self.gradient_checkpointing and self.training
                x = checkpoint(block, x, use_reentrant=False) if is_on else block(x)
            return x

    Net().train(repaired)(torch.ones(1024, 64)).sum().backward()


@case("unread-variable", "`del saved, weights`")
def a_loaded_checkpoint(repaired):
    model = mlp(256, 50)
    saved = {"model": {name: each.clone() for name, each in model.state_dict().items()}}
    weights = saved["model"]
    model.load_state_dict(weights)
    if repaired:
        del saved, weights
    model(torch.ones(256, 256)).sum().backward()


@case("consider-dropping-checkpoint", "saved['model'] holds", "saved = ")
def a_loaded_checkpoint_whose_variable_is_used_again(repaired):
    model, file = mlp(256, 12), io.BytesIO()
    torch.save({"model": model.state_dict()}, file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    model.load_state_dict(saved["model"])
    saved = None if repaired else saved
    for step in range(5):
        model(torch.ones(8, 256)).sum().backward()
        if step == 1000:
            saved = model.state_dict()
            torch.save(saved, file)


@case("retained-graph", "Through model.mean, autograd")
def a_running_statistic_that_is_updated_with_its_graph(repaired):
    model = mlp(depth=2)
    model.mean = torch.zeros(64)
    for _ in range(12):
        spread = model(torch.ones(1024, 64)).var(0)
        model.mean = 0.9 * model.mean + (spread.detach() if repaired else spread)


@case("piled-up", "metric.seen holds")
def a_pile_in_an_object_that_ends_as_garbage(repaired):
    metric = types.SimpleNamespace(seen=[])
    metric.itself = metric
    for _ in range(12):
        metric.seen.append(torch.ones(1 if repaired else 2**16))


@case("reference-cycle", "Exp.forward makes")
def an_output_on_ctx(repaired):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = x.exp()
            if repaired:
                ctx.save_for_backward(result)
            else:
                ctx.result = result
            return result

        @staticmethod
        def backward(ctx, slope):
            return slope * (ctx.saved_tensors[0] if repaired else ctx.result)

    weight = torch.ones(512, 256, requires_grad=True)
    for _ in range(20):
        Exp.apply(weight).sum().backward()


@case("reference-cycle", "weakref")
def a_record_that_refers_to_itself(repaired):
    with collector.paused():
        for _ in range(20):
            record = {"picture": torch.rand(512, 256)}
            record["all"] = None if repaired else record


@case("piled-up", "Each pass adds 1.0 MiB")
def as_wide_as_a_hidden_layer(repaired):
    model, kept = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 512)), []
    with torch.no_grad():
        for _ in range(13):
            kept.append(model(torch.rand(512, 8)).mean() if repaired else model(torch.rand(512, 8)))


LONG = ("checkpointed_resnet", "accumulated_gradients")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long) if name in LONG else name for name in CASES]
)
def test_the_fix_saves_what_was_promised_and_ends_the_finding(name):
    check(name)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "run",
    [
        hook,
        list_and_cat,
        list_of_losses,
        overlapping_windows,
        logits_in_training,
        checkpointed_segments,
    ],
)
def test_the_same_on_a_gpu(run):
    with torch.device("cuda"):
        run(False)  # a GPU's libraries take their workspaces at the first call
        check(run.__name__)


def check(name):
    run, code, words, blamed = CASES[name]
    faulty, repaired = traced(run, False), traced(run, True)
    [finding] = [each for each in faulty.findings if each.code == code]
    assert words in finding.message + finding.fix
    assert finding.saves_bytes == pytest.approx(faulty.peak_bytes - repaired.peak_bytes, rel=0.2)
    assert [each for each in repaired.findings if each.code == code or not each.is_choice] == []
    assert source_at(__file__, int(finding.path.split(":")[-1])).startswith(blamed)
    heading = "Choices, if" if code.startswith("consider-") else "What to do"
    assert f"[{code}, saves" in str(faulty).partition(heading)[2].partition("\n\n")[0]


@pytest.mark.parametrize("is_list", [False, True])
def test_a_loss_that_keeps_only_graph_nodes(is_list, device):
    def epoch(keep):
        model, total, losses = mlp(8), 0, []
        for _ in range(20):
            loss = model(torch.ones(2, 8)).mean()
            loss.backward()
            if is_list:
                losses.append(keep(loss))
            else:
                total += keep(loss)

    [finding] = traced(epoch, lambda loss: loss).findings
    blamed = source_at(__file__, int(finding.path.split(":")[-1]))
    assert (finding.code, "host's memory" in finding.message) == ("retained-graph", True)
    assert blamed.startswith("loss = " if is_list else "total += ")
    assert traced(epoch, torch.Tensor.item).findings == ()


def summed_over_time():
    cell, inputs = nn.GRUCell(64, 64), torch.ones(12, 512, 64)
    for _ in range(4):
        state, loss, states = None, 0, []
        for item in inputs:
            states.append(state := cell(item, state))
            loss += state.square().mean()
        loss.backward()


def inner_gradients_before_one_outer_pass():
    weight, losses = torch.ones(64, 64, requires_grad=True), []
    for task in torch.ones(6, 512, 64):
        (slope,) = torch.autograd.grad((task @ weight).tanh().sum(), weight, create_graph=True)
        losses.append((task @ (weight - slope)).tanh().sum())
    torch.stack(losses).sum().backward()


def batches_made_in_advance():
    model, batches = mlp(depth=1), []
    for _ in range(12):
        batches.append(torch.ones(512, 64))
    for batch in batches:
        model(batch).sum().backward()


def classifier():
    model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 10))
    F.cross_entropy(model(torch.ones(512, 64)), torch.zeros(512, dtype=torch.long)).backward()


def transposed_copy():
    return torch.ones(MIB).view(1024, 1024).T.reshape(-1)


@pytest.mark.parametrize(
    "run",
    [
        *(summed_over_time, inner_gradients_before_one_outer_pass, batches_made_in_advance),
        *(classifier, transposed_copy, lambda: train(resnet18(), torch.ones(2, 3, 32, 32))),
    ],
)
def test_what_only_looks_like_a_fault(run):
    assert [finding for finding in traced(run).findings if not finding.is_choice] == []


def test_a_copy_that_fails_is_named():
    with pytest.raises(RuntimeError, match="copied-view") as caught, cp.trace_memory():
        torch.ones(1024).expand(2**35, 1024).reshape(-1)
    assert caught.value.report.findings[0].saves_bytes == 2**47
