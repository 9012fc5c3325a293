"""Hugging Face, polars, scikit-learn, XGBoost, LightGBM and Lightning."""

import pytest
import torch
from helpers import cloudpickle

from . import case, noise


def rows(count=5000):
    texts = [f"row {n} " * 30 for n in range(count)]
    return pytest.importorskip("datasets").Dataset.from_dict({"text": texts})


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    words = {f"w{n}": n for n in range(20_000)}
    native = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    native.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return pytest.importorskip("transformers").PreTrainedTokenizerFast(tokenizer_object=native)


@case("whole")
def dataset_in_memory(folder):
    whole = rows()
    yield lambda config: whole


@case("sample", ("whole-table", "sample", "sample = sample.flatten_indices()"))
def shuffled_sample(folder):
    sample = rows().shuffle(seed=0).select(range(100))
    yield lambda config: sample
    sample = sample.flatten_indices()
    yield lambda config: sample


@case("first", ("whole-table", "first", "first = first.flatten_indices()"))
def first_rows(folder):
    if pytest.importorskip("pyarrow").Table in cloudpickle.Pickler.dispatch_table:
        pytest.skip("once Ray has started, its own reducer writes only a slice's rows")
    first = rows().select(range(100))
    yield lambda config: first
    first = first.flatten_indices()
    yield lambda config: first


@case(
    None,
    ("whole-table", "splits['train']", "splits['train'] = splits['train'].flatten_indices()"),
    ("whole-table", "splits['test']", "splits['test'] = splits['test'].flatten_indices()"),
)
def both_splits(folder):
    splits = rows().train_test_split(0.2, seed=0)
    yield lambda config: splits
    splits.update({name: split.flatten_indices() for name, split in splits.items()})
    yield lambda config: splits


@case(None)
def sample_on_disk(folder):
    rows().save_to_disk(folder)
    sample = pytest.importorskip("datasets").load_from_disk(folder).select(range(100))
    yield lambda config: sample


@case("tokens")
def fast_tokenizer(folder):
    tokens = tokenizer()
    yield lambda config: tokens


@case("encoded")
def encodings(folder):
    encoded = tokenizer()(["w1 w2 w3 " * 20] * 300)
    yield lambda config: encoded


@case(None, ("unpicklable", "trainer", "repair=True"))
def trained_trainer(folder):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, n_layers=1, n_heads=1, hidden_dim=8)

    def make():
        model = transformers.DistilBertForSequenceClassification(config)
        arguments = transformers.TrainingArguments(folder, max_steps=1, use_cpu=True)
        return transformers.Trainer(model, arguments, None, [{"input_ids": [1], "labels": 1}])

    trainer = make()
    trainer.train()
    yield lambda config: trainer
    yield lambda config: make()


@case("frame['note']")
def polars_frame(folder):
    frame = pytest.importorskip("polars").DataFrame({"id": range(5000), "note": ["x" * 300] * 5000})
    yield lambda config: frame


@case("forest")
def random_forest(folder):
    forest = (
        pytest.importorskip("sklearn.ensemble")
        .RandomForestRegressor(3)
        .fit(noise(3000, 2), noise(3000))
    )
    yield lambda config: forest


@case("pipeline")
def text_pipeline(folder):
    words = pytest.importorskip("sklearn.feature_extraction.text").TfidfVectorizer()
    pipeline = pytest.importorskip("sklearn.pipeline").make_pipeline(words)
    pipeline.fit([f"word{n}" for n in range(20_000)])
    yield lambda config: pipeline


@case("booster")
def xgboost_model(folder):
    xgboost = pytest.importorskip("xgboost")
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(noise(500, 4), noise(500)), 20)
    yield lambda config: booster


@case(None, ("unpicklable", "matrix", "build the DMatrix inside"))
def xgboost_data(folder):
    xgboost, features = pytest.importorskip("xgboost"), noise(10, 2)
    matrix = xgboost.DMatrix(features)
    yield lambda config: matrix
    yield lambda config: xgboost.DMatrix(features)


@case("booster")
def lightgbm_model(folder):
    lightgbm = pytest.importorskip("lightgbm")
    data = lightgbm.Dataset(noise(500, 4), noise(500))
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, data, 20)
    yield lambda config: booster


@case(None, ("unpicklable", "data", "build the Dataset inside"))
def lightgbm_data(folder):
    lightgbm, features = pytest.importorskip("lightgbm"), noise(50, 2)
    data = lightgbm.Dataset(features).construct()
    yield lambda config: data
    yield lambda config: lightgbm.Dataset(features)


@case(None, ("equal-copies", "module", "save_hyperparameters(ignore=['embeddings'])"))
def saved_hyperparameters(folder):
    class Module(pytest.importorskip("lightning.pytorch").LightningModule):
        def __init__(self, embeddings, rate, ignore):
            super().__init__()
            self.save_hyperparameters(ignore=ignore)
            self.table = torch.nn.Embedding.from_pretrained(embeddings)

    module = Module(torch.rand(2000, 100), 0.1, [])
    yield lambda config: module
    module = Module(torch.rand(2000, 100), 0.1, ["embeddings"])
    yield lambda config: module
