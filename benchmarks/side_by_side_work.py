"""The workloads of `side_by_side.py` that no example provides. Each prints its figures as JSON."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from random import Random

import ray


def sweep():
    """24 trials of 2 CPUs, 12 at a time. Most stop early, and a few run several times as long."""
    from ray import tune

    def trial(config):
        time.sleep(config["seconds"])
        return {"loss": 1 / config["seconds"]}

    random = Random(0)
    lengths = [min(75, 22 * random.lognormvariate(0, 0.7)) for _ in range(24)]
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            tune.with_resources(trial, {"CPU": 2}),
            param_space={"seconds": tune.grid_search(lengths)},
            tune_config=tune.TuneConfig(max_concurrent_trials=12, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
    return {"failed": len(results.errors)}


def service():
    """Requests of 2 s, whose rate climbs from 1 to 10 a second, falls back, and stays low."""
    import numpy as np
    from ray import serve

    @serve.deployment(
        ray_actor_options={"num_cpus": 1},
        logging_config={"log_level": "WARNING"},
        autoscaling_config={
            "min_replicas": 1,
            "max_replicas": 12,
            "target_ongoing_requests": 2,
            "metrics_interval_s": 1,
            "look_back_period_s": 4,
            "upscale_delay_s": 2,
            "downscale_delay_s": 8,
        },
    )
    async def model():
        await asyncio.sleep(2)

    async def request(handle):
        began = time.monotonic()
        await asyncio.wait_for(handle.remote(), 60)
        return time.monotonic() - began

    async def load(handle):
        began, due_s, requests = time.monotonic(), 0.0, []
        while due_s < 120:
            await asyncio.sleep(began + due_s - time.monotonic())
            requests.append(asyncio.create_task(request(handle)))
            due_s += 1 / np.interp(due_s, [0, 25, 45, 80, 120], [1, 10, 10, 2, 2])
        return await asyncio.gather(*requests, return_exceptions=True)

    serve.start(proxy_location="Disabled")
    answers = asyncio.run(load(serve.run(model.bind())))
    serve.shutdown()
    waits = [answer - 2 for answer in answers if not isinstance(answer, BaseException)]
    failed = len(answers) - len(waits)
    return {"requests": len(answers), "failed": failed, "mean_wait_s": statistics.mean(waits)}


def burst():
    """64 tasks of 1 CPU and 5 to 15 s at once, and then one about every 2 s for 100 s."""

    @ray.remote(num_cpus=1, max_retries=0)
    def work(submitted_at, seconds):
        waited_s = time.time() - submitted_at
        time.sleep(seconds)
        return waited_s

    random, began, due_s = Random(0), time.time(), 0.0
    tasks = [work.remote(began, random.uniform(5, 15)) for _ in range(64)]
    while (due_s := due_s + random.expovariate(1 / 2)) < 100:
        time.sleep(max(0, began + due_s - time.time()))
        tasks.append(work.remote(time.time(), random.uniform(5, 15)))
    return {"failed": 0, "mean_wait_s": statistics.mean(ray.get(tasks))}


if __name__ == "__main__":
    ray.init(logging_level="ERROR")
    figures = {work.__name__: work for work in (sweep, service, burst)}[sys.argv[1]]()
    print("FIGURES", json.dumps(figures))
