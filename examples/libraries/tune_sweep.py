"""A Ray Tune sweep. Each trial reserves its CPUs as a placement group.

raytide run examples/libraries/cluster.yaml -- python examples/libraries/tune_sweep.py
"""

import argparse
import tempfile
import time

import ray
from ray import tune


def trial(config):
    time.sleep(config["seconds"])
    return {"loss": (config["width"] - 2) ** 2}


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--trials", type=int, default=8)
parser.add_argument("--seconds", type=float, default=5, help="for each trial")
parser.add_argument("--cpus", type=float, default=1, help="for each trial")
options = parser.parse_args()

ray.init(logging_level="ERROR")
# On real machines, results need storage that every node can reach, such as a bucket.
with tempfile.TemporaryDirectory() as storage:
    results = tune.Tuner(
        tune.with_resources(trial, {"CPU": options.cpus}),
        param_space={"width": tune.grid_search(range(options.trials)), "seconds": options.seconds},
        tune_config=tune.TuneConfig(metric="loss", mode="min", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=storage, verbose=0),
    ).fit()
    if results.errors:
        raise results.errors[0]
    print(
        f"The best of {len(results)} trials has width {results.get_best_result().config['width']}."
    )
