"""A scikit-learn pipeline over a captured DataFrame. Needs `scikit-learn`."""

import numpy as np
import pandas as pd
import ray
from ray import tune
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import closure_probe as cp


def search():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(700_000, 20))).add_prefix("sensor")
    frame["price"] = frame["sensor0"] * 3 + frame["sensor1"] ** 2
    pipeline = make_pipeline(StandardScaler(), Ridge())

    def objective(config):
        features, prices = frame.drop(columns="price"), frame["price"]
        pipeline.set_params(ridge__alpha=config["alpha"]).fit(features[:-1000], prices[:-1000])
        return {"loss": 1 - pipeline.score(features[-1000:], prices[-1000:])}

    config = {"alpha": tune.grid_search([1, 10**6])}
    return tune.run(objective, config=config, metric="loss", mode="min", verbose=0).best_result


if __name__ == "__main__":
    with cp.guard() as guard:
        ray.init(num_cpus=2, include_dashboard=False)
        print(f"Best loss: {search()['loss']:.3f}")
        print(guard.reports[0])
        ray.shutdown()
