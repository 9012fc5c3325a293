"""Steps that run inside Hugging Face's and Lightning's own loops."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import closure_probe as cp

pytestmark = [pytest.mark.slow, pytest.mark.integration]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def gpt2(transformers, vocabulary, **config):
    sizes = {"n_positions": 256, "n_embd": 64, "n_layer": 6, "n_head": 2, "attn_pdrop": 0}
    config = transformers.GPT2Config(vocab_size=vocabulary, use_cache=False, **sizes | config)
    return transformers.GPT2LMHeadModel(config)


def trainer_for(transformers, model, folder, length, reduce=None, **arguments):
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(200, (64, length))]
    quiet = {"report_to": [], "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), max_steps=2, **quiet | arguments)
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda _: {},
        preprocess_logits_for_metrics=reduce,
    )


def traced(run):
    with cp.trace_memory() as trace:
        run()
    return trace


def assert_it_is_repaired(code, faulty, repaired):
    [finding] = [each for each in faulty.findings if each.code == code]
    assert finding.saves_bytes == pytest.approx(faulty.peak_bytes - repaired.peak_bytes, rel=0.2)
    assert code not in [each.code for each in repaired.findings]
    return finding


@pytest.mark.parametrize("joins", [True, False])
def test_a_trainer_that_gathers_every_batchs_logits(transformers, tmp_path, joins):
    model, options = gpt2(transformers, 4096), {"per_device_eval_batch_size": 2}
    options["eval_do_concat_batches"] = joins
    faulty, repaired = (
        traced(trainer_for(transformers, model, tmp_path, 32, reduce, **options).evaluate)
        for reduce in (None, lambda logits, _: logits.argmax(-1))
    )
    finding = assert_it_is_repaired("gathered-predictions", faulty, repaired)
    assert "preprocess_logits_for_metrics" in finding.fix


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        ("consider-checkpointing", {"gradient_checkpointing": True}),
        ("consider-accumulation", {"gradient_accumulation_steps": 4}),
        ("consider-bfloat16", {"bf16": True}),
    ],
)
def test_the_trainers_own_remedies(transformers, tmp_path, code, remedy):
    def train(**options):
        batch = 16 // options.get("gradient_accumulation_steps", 1)
        options["per_device_train_batch_size"] = batch
        model = gpt2(transformers, 256)
        return traced(trainer_for(transformers, model, tmp_path, 64, **options).train)

    plain = train()
    assert_it_is_repaired(code, plain, train(**remedy))
    assert "transformer.h[*].mlp" in str(plain)
    assert "transformers" in plain.lines[0].inner[0].filename


def test_eager_attention(transformers):
    def step(implementation):
        model = gpt2(transformers, 256, n_head=8, attn_implementation=implementation)
        ids = torch.randint(256, (2, 256))
        return traced(lambda: model(input_ids=ids, labels=ids).loss.backward())

    assert_it_is_repaired("attention-matrix", step("eager"), step("sdpa"))


def test_a_lightning_module_that_keeps_its_outputs(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Net(lightning.LightningModule):
        def __init__(self, keep):
            super().__init__()
            self.layer, self.outputs, self.keep = nn.Linear(8, 1024), [], keep

        def training_step(self, batch):
            output = self.layer(batch)
            self.outputs.append(self.keep(output.detach()))
            return output.mean()

        def on_train_epoch_end(self):
            self.outputs.clear()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(keep):
        trainer = lightning.Trainer(max_epochs=1, barebones=True, default_root_dir=tmp_path)
        return traced(lambda: trainer.fit(Net(keep), DataLoader(torch.ones(40 * 64, 8), 64)))

    finding = assert_it_is_repaired("piled-up", fit(lambda x: x), fit(torch.mean))
    assert finding.message.startswith("self.outputs holds 40 tensors")
