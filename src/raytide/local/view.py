"""A cluster's status and events as plain data: what `--json` prints and the Python API returns."""

import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from raytide.files import last_words
from raytide.local.head import HEAD
from raytide.local.home import ClusterDir, Record
from raytide.local.remote import notes
from raytide.local.supervisor import CONTROLLER, SUPERVISOR
from raytide.model.history import Sample
from raytide.model.ledger import Ledger
from raytide.model.plan import Event, Waiting
from raytide.model.reasons import Reason
from raytide.model.resources import Amounts, quantities
from raytide.model.status import Status
from raytide.processes import ProcessId, running
from raytide.providers.process.raystart import has_started
from raytide.store.sqlite import SqliteStore

Json = dict[str, Any]
NO_SUPERVISOR = (
    "The supervisor is not running, so nothing would restart the controller. "
    "Run `raytide up` again."
)


def read_store(directory: ClusterDir) -> tuple[Status, Ledger]:
    if not directory.store.exists():
        return Status(), Ledger()
    with closing(SqliteStore(directory.store)) as store:
        return store.report()


def read_events(directory: ClusterDir, after: int) -> list[tuple[int, Json]]:
    if not directory.store.exists():
        return []
    with closing(SqliteStore(directory.store)) as store:
        return [(serial, describe_event(event)) for serial, event in store.events(after)]


def read_timeline(directory: ClusterDir, after: int) -> list[tuple[int, Json]]:
    if not directory.store.exists():
        return []
    with closing(SqliteStore(directory.store)) as store:
        return [
            (
                serial,
                {
                    "time": moment,
                    "price_per_hour": totals.price_per_hour,
                    "total_cost": totals.cost,
                    "resources": describe_use(totals.capacity, totals.used),
                },
            )
            for serial, moment, totals in store.totals(after)
        ]


def read_history(directory: ClusterDir) -> tuple[list[Sample], float]:
    """The samples, and the time up to which the last one holds."""
    if not directory.store.exists():
        return [], 0.0
    with closing(SqliteStore(directory.store)) as store:
        samples = store.history()
        watched = running(directory.pid_file(CONTROLLER)) or notes.beat(directory).get("pid")
        # The ledger changes last when the teardown stops the bill.
        until = time.time() if watched else store.report()[1].as_of
        return samples, max([until, *(sample.time for sample in samples[-1:])])


def head_serves(directory: ClusterDir, record: Record) -> bool:
    if record.remote:
        return bool(notes.beat(directory))
    return bool(running(directory.pid_file(HEAD))) and has_started(directory.output(HEAD))


def _health(directory: ClusterDir, status: Status) -> tuple[str, dict[str, str], Json]:
    """Of a cluster that is meant to be up: its state, its daemons' problems, its controller."""
    controller = ProcessId.read(directory.pid_file(CONTROLLER))
    alive, state, problems = bool(controller and controller.find()), "up", {}
    if not (alive and status.ready):
        booting = running(directory.pid_file(HEAD)) and not has_started(directory.output(HEAD))
        state = "starting" if booting or not status.config_digest else "degraded"
        if controller and not alive:
            problems["controller"] = _no_controller(last_words(directory.output(CONTROLLER)))
    if state == "up" and not running(directory.pid_file(SUPERVISOR)):
        state = "degraded"
        problems["supervisor"] = NO_SUPERVISOR
    return state, problems, {"pid": controller.pid if controller else None, "alive": alive}


def _health_on_head(directory: ClusterDir, status: Status) -> tuple[str, dict[str, str], Json]:
    beat, problems = notes.beat(directory), notes.read(directory, "problems")
    controller = {"pid": beat.get("pid"), "alive": bool(beat.get("pid"))}
    if notes.outcome(directory) is None:
        return "starting", {}, controller
    if not beat:
        cause = problems.get("tunnel", "The head cannot be reached")
        problems["tunnel"] = f"{cause.rstrip('.')}. This is the last that was seen."
    elif not beat["pid"]:
        problems["controller"] = _no_controller(beat["last_words"])
    elif not beat["supervised"]:
        problems["supervisor"] = NO_SUPERVISOR
    is_well = beat.get("pid") and beat["supervised"] and status.ready
    return "up" if is_well else "degraded", problems, controller


def _no_controller(said: str) -> str:
    return (
        "The controller is not running, so this is the last that it saw. "
        f"If it does not come back by itself, run `raytide up` again. {said}"
    ).strip()


def describe_cluster(directory: ClusterDir, record: Record) -> Json:
    status, ledger = read_store(directory)
    state, own, controller = (_health_on_head if record.remote else _health)(directory, status)
    problems = {**status.problems, **own}
    if record.state != "up":
        state, problems = record.state, dict(status.problems) if record.state != "down" else {}
        problems |= {f"left over {n}": text for n, text in enumerate(record.leftovers, 1)}
    return {
        "name": record.name,
        "state": state,
        "stop_reason": record.stop_reason or None,
        "file": record.source or None,
        "created_at": record.created_at,
        "ray_address": record.ray_address,
        "dashboard_url": f"http://{record.dashboard_address}",
        "controller": controller,
        **describe_scaling(status, ledger, problems),
    }


def describe_scaling(status: Status, ledger: Ledger, problems: Mapping[str, str]) -> Json:
    return {
        "mode": status.mode.value,
        "resources": describe_use(status.capacity, status.used),
        "price_per_hour": round(ledger.price_per_hour, 6),
        "max_price_per_hour": status.max_price_per_hour,
        "max_total_cost": status.max_total_cost,
        "estimated_prices": list(status.estimated_types),
        **describe_bill(ledger.at(time.time())),
        "nodes": [
            {
                "id": node.id,
                "type": node.node_type,
                "machine": node.machine or None,
                "state": node.state,
                **describe_reason(node.reason),
                "price_per_hour": node.price_per_hour,
                "created_at": node.created_at,
                "drifted": node.drifted,
            }
            for node in status.nodes
        ],
        "waiting": [describe_waiting(waiting) for waiting in status.waiting],
        "request_resources": describe_floor(status),
        "problems": [{"topic": topic, "message": text} for topic, text in problems.items()],
    }


def describe_floor(status: Status) -> Json | None:
    if (floor := status.floor) is None:
        return None
    timeout_s = status.floor_timeout_s
    return {
        "bundles": [
            {
                "resources": quantities(bundle.shape.resources),
                "labels": bundle.shape.where or None,
                "count": bundle.count,
            }
            for bundle in floor.bundles
        ],
        "since": floor.since,
        "expires_at": None if timeout_s is None else floor.since + timeout_s,
    }


def describe_use(capacity: Amounts, used: Amounts) -> list[Json]:
    taken = quantities(used)
    return [
        {"name": name, "total": total, "used": taken.get(name, 0)}
        for name, total in quantities(capacity).items()
    ]


def describe_bill(ledger: Ledger) -> Json:
    return {
        "total_cost": round(ledger.cost, 6),
        "bill": [
            {
                "type": name,
                "peak_nodes": meter.peak_nodes,
                "node_seconds": round(meter.node_seconds, 1),
                "cost": round(meter.cost, 6),
            }
            for name, meter in ledger.meters.items()
        ],
    }


def describe_waiting(waiting: Waiting) -> Json:
    shape = waiting.demand.shape
    return {
        "kind": waiting.purpose.value,
        "resources": quantities(shape.resources),
        "labels": shape.where or None,
        "group": waiting.group or None,
        "count": waiting.demand.count,
        **describe_reason(waiting.reason),
    }


def describe_reason(reason: Reason) -> Json:
    return {
        "reason": reason.text,
        "reason_code": reason.code.value,
        "advice": reason.advice or None,
    }


def describe_event(event: Event) -> Json:
    return {
        "time": event.time,
        "kind": event.kind.value,
        "message": event.message,
        "type": event.node_type or None,
        "nodes": list(event.nodes),
    }
