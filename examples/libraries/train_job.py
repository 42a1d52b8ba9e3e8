"""A Ray Train job with one GPU for each worker. It fits a line with NumPy, so it needs no torch.

raytide run examples/libraries/cluster.yaml -- python examples/libraries/train_job.py
"""

import argparse
import tempfile
import time

import numpy as np
import ray
from ray import train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


def fit_a_line(config):
    x, slope = np.random.default_rng(train.get_context().get_world_rank()).normal(size=1000), 0.0
    for _ in range(config["epochs"]):
        time.sleep(config["seconds"])
        error = slope * x - 3 * x
        slope -= np.mean(error * x)
        train.report({"loss": float(np.mean(error**2))})  # every worker waits here for the others


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--workers", type=int, default=2, help="each takes one GPU")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--seconds", type=float, default=1, help="for each epoch")
options = parser.parse_args()

ray.init(logging_level="ERROR")
# On real machines, checkpoints need storage that every node can reach, such as a bucket.
with tempfile.TemporaryDirectory() as storage:
    DataParallelTrainer(
        fit_a_line,
        train_loop_config={"epochs": options.epochs, "seconds": options.seconds},
        scaling_config=train.ScalingConfig(num_workers=options.workers, use_gpu=True),
        run_config=train.RunConfig(storage_path=storage),
    ).fit()
print(f"{options.workers} workers trained for {options.epochs} epochs.")
