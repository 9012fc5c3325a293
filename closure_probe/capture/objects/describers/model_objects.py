"""Describers for the datasets, tokenizers and models of libraries other than torch."""

from __future__ import annotations

from typing import Any

from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.describers.description import Describer, Description
from closure_probe.display import counted

# Hugging Face's datasets, tokenizers and encodings.


def describe_dataset(dataset: Any) -> Description:
    rows = counted(len(dataset), "row")
    if len(dataset) != dataset.data.num_rows:
        rows = f"{len(dataset):,} of {counted(dataset.data.num_rows, 'row')}"
    where = "on disk" if dataset.cache_files else "in memory"
    return Description("dataset", f"{rows}, {counted(dataset.num_columns, 'column')}, {where}")


def describe_tokenizer(tokenizer: Any) -> Description:
    return Description("tokenizer", counted(tokenizer.vocab_size, "token"))


def describe_native_tokenizer(tokenizer: Any) -> Description:
    return Description("tokenizer", counted(tokenizer.get_vocab_size(), "token"))


def describe_batch(batch: Any) -> Description:
    """Count the full encodings too: their offsets and tokens outweigh the ids of a batch."""
    details = counted(len(batch.encodings or ()), "full encoding")
    return Description("tokenizer", f"{counted(len(batch.data), 'field')}, {details}")


def describe_encoding(encoding: Any) -> Description:
    return Description("tokenizer", counted(len(encoding), "token"))


HUGGING_FACE: dict[str, Describer] = {
    "datasets.arrow_dataset.Dataset": describe_dataset,
    "tokenizers.Encoding": describe_encoding,
    "tokenizers.Tokenizer": describe_native_tokenizer,
    "transformers.tokenization_utils_base.BatchEncoding": describe_batch,
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase": describe_tokenizer,
}


# The models, data and trainers of scikit-learn, XGBoost, LightGBM and Lightning.


def describe_estimator(estimator: Any) -> Description:
    """Describe a scikit-learn estimator as a "model", unless its class is the user's own.

    Advice treats a model as one thing. Attributes that fitting has set end in an underscore.
    """
    own = vars(estimator)
    words = [counted(len(own[name]), noun) for name, noun in _PARTS.items() if name in own]
    if "n_features_in_" in own:
        words.append(f"fitted on {counted(own['n_features_in_'], 'feature')}")
    kind = "object" if is_users_module(type(estimator).__module__) else "model"
    return Description(kind, ", ".join(words))


def describe_xgboost_booster(booster: Any) -> Description:
    return Description("model", counted(booster.num_boosted_rounds(), "round"))


def describe_xgboost_matrix(matrix: Any) -> Description:
    rows, columns = counted(matrix.num_row(), "row"), counted(matrix.num_col(), "column")
    return Description("dataset", f"{rows}, {columns}, in native memory")


def describe_lightgbm_booster(booster: Any) -> Description:
    return Description("model", counted(booster.num_trees(), "tree"))


def describe_lightgbm_data(data: Any) -> Description:
    return Description("dataset", "raw data freed" if data.data is None else "with its raw data")


def describe_trainer(trainer: Any) -> Description:
    steps, callbacks = counted(trainer.global_step, "step"), len(trainer.callbacks)
    return Description("model", f"{steps} taken, {counted(callbacks, 'callback')}")


def describe_data_module(module: Any) -> Description:
    return Description("object", "attached to a trainer" if module.trainer else "data module")


_PARTS = {"steps": "step", "estimators_": "estimator", "vocabulary_": "term"}

MODELS: dict[str, Describer] = {
    "lightgbm.basic.Booster": describe_lightgbm_booster,
    "lightgbm.basic.Dataset": describe_lightgbm_data,
    "lightning.pytorch.LightningDataModule": describe_data_module,
    "lightning.pytorch.Trainer": describe_trainer,
    "pytorch_lightning.LightningDataModule": describe_data_module,
    "pytorch_lightning.Trainer": describe_trainer,
    "sklearn.base.BaseEstimator": describe_estimator,
    "xgboost.core.Booster": describe_xgboost_booster,
    "xgboost.core.DMatrix": describe_xgboost_matrix,
}
