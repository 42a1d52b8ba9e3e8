"""A plan, as Ray and as people are told of it."""

from collections.abc import Mapping
from dataclasses import replace

from raytide.model.claims import PENDING
from raytide.model.config import ClusterConfig
from raytide.model.demand import Purpose
from raytide.model.plan import Plan
from raytide.model.ray import RayReport
from raytide.model.reasons import Why
from raytide.model.status import NodeLine, Status


def ray_report(plan: Plan, config: ClusterConfig, head_id: str) -> RayReport:
    workers = [
        replace(t, max_workers=min(t.max_workers, config.max_workers))
        for t in config.worker_types.values()
    ]
    return RayReport(
        head_id=head_id,
        node_types=(replace(config.head, min_workers=1, max_workers=1), *workers),
        pending=tuple(view.claim for view in plan.nodes if view.claim.phase in PENDING),
        failures=tuple(plan.state.backoffs.items()),
        # Ray may cancel the tasks listed here, and matches them by resources alone.
        infeasible=tuple(
            w.demand.shape.resources
            for w in plan.waiting
            if w.purpose is Purpose.WORK
            and w.reason.code is Why.NO_TYPE_FITS
            and not w.demand.shape.where
        ),
    )


def status(plan: Plan, config: ClusterConfig, ready: bool, problems: Mapping[str, str]) -> Status:
    types = (config.head, *config.worker_types.values())
    return Status(
        ready=ready,
        config_digest=config.digest,
        nodes=tuple(
            NodeLine(
                claim.id,
                claim.node_type,
                view.state,
                view.reason,
                claim.price_per_hour,
                claim.created_at,
                config.has_edited(claim.node_type, claim.fingerprint),
            )
            for view in plan.nodes
            for claim in [view.claim]
        ),
        waiting=plan.waiting,
        problems={**problems, **plan.problems},
        estimated_types=tuple(t.name for t in types if t.price_is_estimate and t.price_per_hour),
        max_price_per_hour=config.policy.max_price_per_hour,
        max_total_cost=config.policy.max_total_cost,
    )
