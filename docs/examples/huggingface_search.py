"""Hugging Face's `Trainer.hyperparameter_search`, with a pretrained model that `model_init` holds.

Needs `transformers` and `accelerate`, and downloads distilbert/distilbert-base-uncased.
"""

import copy
import tempfile

import ray
from ray import tune
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

import closure_probe as cp

MODEL = "distilbert/distilbert-base-uncased"
REVIEWS = {"a fine film": 1, "dull and slow": 0, "warm and funny": 1, "a waste of time": 0}


def search(folder):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    pretrained = AutoModelForSequenceClassification.from_pretrained(MODEL)
    rows = [{**tokenizer(text), "label": label} for text, label in REVIEWS.items()]

    def model_init():
        return copy.deepcopy(pretrained)

    arguments = TrainingArguments(
        folder, max_steps=2, eval_strategy="epoch", save_strategy="no", report_to=[], use_cpu=True
    )
    trainer = Trainer(
        args=arguments,
        model_init=model_init,
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer,
    )
    return trainer.hyperparameter_search(
        lambda trial: {"learning_rate": tune.loguniform(1e-5, 1e-4)},
        n_trials=2,
        backend="ray",
        verbose=0,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, cp.guard() as guard:
        ray.init(num_cpus=2, include_dashboard=False)
        print(f"Best loss: {search(folder).objective:.3f}")
        print(guard.reports[0])
        ray.shutdown()
