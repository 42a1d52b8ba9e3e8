"""Warns that a Ray which somebody else started may be hiding some of its demand."""

from raytide.model.ray import NodeStatus, RayState
from raytide.model.ray_settings import DEFAULTS, SHAPE_LIMIT

TOPIC = "shapes"
RAYS_LIMIT = 100
# A raylet counts each function apart, and Ray then merges those that ask for the same resources.
NEAR_THE_LIMIT = 90
WARNING = (
    f"About {RAYS_LIMIT} shapes of request are waiting, or more. By default a Ray node reports no "
    "more than that, and no worker is launched for the rest. Start Ray on every node with "
    f"{SHAPE_LIMIT}={DEFAULTS[SHAPE_LIMIT]}, unless you already do."
)


def warning(ray: RayState) -> str:
    """Ray does not tell its limit, but more shapes than it would allow show that it was raised."""
    nodes = sum(node.status is not NodeStatus.DEAD for node in ray.nodes)
    return WARNING if NEAR_THE_LIMIT <= len(ray.demands) <= RAYS_LIMIT * nodes else ""
