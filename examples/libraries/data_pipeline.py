"""A Ray Data pipeline: tasks prepare blocks on CPUs, and a pool of actors scores them on GPUs.

raytide run examples/libraries/cluster.yaml -- python examples/libraries/data_pipeline.py
"""

import argparse
import os
import time
from collections import Counter

import ray


def prepare(row, seconds):
    time.sleep(seconds)
    return {**row, "prepared_on": os.environ["RAY_NODE_TYPE_NAME"]}


class Model:
    def __call__(self, row, seconds):
        time.sleep(seconds)
        return {**row, "scored_on": os.environ["RAY_NODE_TYPE_NAME"]}


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--blocks", type=int, default=60)
parser.add_argument("--cpu-seconds", type=float, default=3, help="for each block")
parser.add_argument("--gpu-seconds", type=float, default=0.2, help="for each block")
parser.add_argument("--max-actors", type=int, default=2, help="each takes one GPU")
options = parser.parse_args()

ray.init(logging_level="ERROR")
rows = (
    ray.data.range(options.blocks, override_num_blocks=options.blocks)
    .map(prepare, fn_args=[options.cpu_seconds])
    .map(
        Model,
        fn_args=[options.gpu_seconds],
        num_gpus=1,
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=options.max_actors),
    )
    .take_all()
)
for stage in ("prepared", "scored"):
    for node_type, count in sorted(Counter(row[f"{stage}_on"] for row in rows).items()):
        print(f"{count} blocks were {stage} on {node_type} workers.")
