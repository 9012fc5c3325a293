"""Hugging Face's datasets, tokenizers and encodings."""

from __future__ import annotations

from typing import Any

from closure_probe.capture.objects.describers.description import Describer, Description
from closure_probe.display import counted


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


DESCRIBERS: dict[str, Describer] = {
    "datasets.arrow_dataset.Dataset": describe_dataset,
    "tokenizers.Encoding": describe_encoding,
    "tokenizers.Tokenizer": describe_native_tokenizer,
    "transformers.tokenization_utils_base.BatchEncoding": describe_batch,
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase": describe_tokenizer,
}
