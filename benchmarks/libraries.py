"""Libraries that drive Ray themselves, each unchanged, on plain Ray and under `share=True`.

`make integrations` runs this. It fails if a library's result differs between the two.
"""

import contextlib
import tempfile
import threading

import numpy as np
import psutil
import ray
import torch
from harness import MIB, in_new_process, private_bytes, table
from ray import tune

import closure_probe as cp

WORKERS = ("ray::ImplicitFunc", "ray::RayTrainWorker")


def hugging_face(folder):
    import huggingface_search

    ray.cloudpickle.register_pickle_by_value(huggingface_search)
    return huggingface_search.search(folder).objective


def flaml(folder):
    from flaml import AutoML

    features = np.random.rand(160_000, 100)
    search = AutoML(estimator_list=["xgboost"], max_iter=2, n_jobs=1, verbose=0, seed=0)
    options = {"eval_method": "holdout", "retrain_full": False, "log_file_name": ""}
    search.fit(features, features[:, 0] > 0.5, use_ray=True, n_concurrent_trials=2, **options)
    return search.best_loss


def neuralforecast(folder):
    import pandas as pd
    from neuralforecast import NeuralForecast
    from neuralforecast.auto import AutoMLP

    series, steps = 2000, 1000
    frame = pd.DataFrame(np.random.rand(series * steps, 14).astype("f4")).add_prefix("x")
    frame = frame.rename(columns={"x0": "y"}).assign(
        unique_id=np.arange(series).repeat(steps), ds=np.tile(np.arange(steps), series)
    )
    config = {"input_size": 8, "hidden_size": tune.choice([16]), "max_steps": 2}
    config.update(val_check_steps=2, hist_exog_list=[f"x{n}" for n in range(1, 14)])
    config.update(logger=False, default_root_dir=folder)
    forecast = NeuralForecast([AutoMLP(h=4, config=config, num_samples=1)], freq=1)
    forecast.fit(frame)
    return forecast.models[0].results.get_best_result().metrics["loss"]


def lightning(folder):
    import lightning_search
    from lightning.pytorch import Trainer
    from ray import train
    from ray.train import lightning as on_ray
    from ray.train.torch import TorchTrainer

    ray.cloudpickle.register_pickle_by_value(lightning_search)
    model, data = lightning_search.Regressor(), lightning_search.Readings()
    model.rate = 0.001

    def loop():
        torch.manual_seed(0)
        trainer = Trainer(
            max_epochs=1,
            limit_train_batches=10,
            strategy=on_ray.RayDDPStrategy(),
            plugins=[on_ray.RayLightningEnvironment()],
            callbacks=[on_ray.RayTrainReportCallback()],
            enable_checkpointing=False,
            logger=False,
        )
        on_ray.prepare_trainer(trainer).fit(model, data)

    where, two = train.RunConfig(storage_path=folder), train.ScalingConfig(num_workers=2)
    return TorchTrainer(loop, scaling_config=two, run_config=where).fit().metrics["loss"]


LIBRARIES = {
    "hugging_face": "Hugging Face `hyperparameter_search`",
    "flaml": "FLAML `AutoML`",
    "neuralforecast": "neuralforecast `AutoMLP`",
    "lightning": "Lightning in a `TorchTrainer`",
}


@contextlib.contextmanager
def sampled_workers():
    """Give a list that fills with the private memory of trials and Train's workers."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.1):
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError, TypeError):  # it has just ended
                    if "".join(process.cmdline()).startswith(WORKERS):
                        samples.append(private_bytes(process.pid))

    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        done.set()


def one_run(library, shares):
    ray.init(num_cpus=2, include_dashboard=False)
    np.random.seed(0)
    torch.manual_seed(0)
    guard = cp.guard(share=True) if shares else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as folder, sampled_workers() as samples, guard:
        result = globals()[library](folder)
    report = guard.reports[0] if shares else None
    size = report and report.stored_bytes + report.total_bytes
    return {"result": float(result), "private": max(samples), "size": size, "text": str(report)}


def run():
    rows = []
    for library, title in LIBRARIES.items():
        plain, shared = (in_new_process(one_run, library, shares) for shares in (False, True))
        print(shared["text"], end="\n\n", flush=True)
        assert np.isclose(plain["result"], shared["result"], rtol=1e-5), (title, plain, shared)
        sizes = shared["size"], plain["private"], shared["private"]
        rows.append([title, *(f"{size / MIB:,.0f} MiB" for size in sizes)])
    return {"libraries": table(["Library", "Its data", "Plain Ray", "`share=True`"], rows)}
