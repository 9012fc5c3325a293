"""Lightning's and Hugging Face's objects, once they have trained, under `repair`."""

import pytest
import torch
from helpers import scores
from torch.utils.data import DataLoader, TensorDataset

import closure_probe as cp

pytestmark = [pytest.mark.slow, pytest.mark.integration]


def assert_a_trial_computes_the_same(train):
    with cp.guard(repair=True) as guard:
        in_trial = scores(train)
    assert guard.reports[0].rebuilt
    assert in_trial == [train({})["score"]]


def test_a_lightning_module_with_its_trainer_and_logger(cluster, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Net(lightning.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := (self.layer(batch[0]) - 1).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    net = Net()
    net.layer = torch.nn.Linear(4, 1)
    rows = DataLoader(TensorDataset(torch.ones(8, 4)), 2, num_workers=1, persistent_workers=True)
    logger = lightning.loggers.TensorBoardLogger(tmp_path)
    lightning.Trainer(max_epochs=1, logger=logger, default_root_dir=tmp_path).fit(net, rows)
    iter(rows)

    def train(config):
        trainer = lightning.Trainer(max_epochs=1, logger=logger, enable_checkpointing=False)
        trainer.fit(net, rows)
        return {"score": trainer.callback_metrics["loss"].item()}

    assert_a_trial_computes_the_same(train)


def test_a_hugging_face_trainer_trains_again(cluster, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, n_layers=1, n_heads=1, hidden_dim=8)
    rows = [{"input_ids": [1, 2, n], "labels": n % 2} for n in range(8)]
    trainer = transformers.Trainer(
        transformers.DistilBertForSequenceClassification(config),
        transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True),
        train_dataset=rows,
    )
    trainer.train()

    def train(config):
        torch.manual_seed(0)
        return {"score": round(trainer.train().training_loss, 5)}

    assert_a_trial_computes_the_same(train)


def test_hugging_faces_remote_code(cluster, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "hf"))
    (tmp_path / "config.json").write_text('{"auto_map": {"AutoConfig": "tiny.TinyConfig"}}')
    (tmp_path / "sizes.py").write_text("WIDTH = 7")
    (tmp_path / "tiny.py").write_text(
        "from transformers import PretrainedConfig\nfrom .sizes import WIDTH\n"
        "class TinyConfig(PretrainedConfig):\n    def width(self): return WIDTH\n"
    )
    remote = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)
    assert cp.measure(lambda config: remote).paths_with("unloadable") == ["remote"]
    assert_a_trial_computes_the_same(lambda config: {"score": remote.width()})
