"""A RayCluster as its sidecar sees it. Pods, Services and security are KubeRay's business."""

from dataclasses import replace
from typing import Any

from raytide.config.manifests.spec import ClusterSpec
from raytide.config.placement import is_packed_by_us
from raytide.kube.names import OURS, Json, slug
from raytide.model.config import ClusterConfig
from raytide.model.ray_settings import PACKING, packing_advice

OF_A_POD = ("template", "rayStartParams", "resources", "labels")
# Not `replicas` or `scaleStrategy`: the sidecar writes those, and that is no edit.
OF_A_GROUP = (
    *OF_A_POD, "groupName", "minReplicas", "maxReplicas", "numOfHosts", "idleTimeoutSeconds",
    "priority", "suspend",
)  # fmt: skip
OF_THE_AUTOSCALER = ("idleTimeoutSeconds", "upscalingMode")
# Ray's own sidecar acts on it, so whoever set it has to hear that this one does not.
UNHONOURED = "idleTerminationOptions"
SECURITY_VARIABLES = ("RAY_USE_TLS", "RAY_AUTH_")


def runs_our_sidecar(body: Json) -> bool:
    spec = body.get("spec")
    options = spec.get("autoscalerOptions") if isinstance(spec, dict) else None
    words = str(_only(options, ("command", "args")))
    return "raytide" in words and "kuberay-autoscaler" in words


def scaling_part(body: Json) -> Json:
    """Even its name is for KubeRay to judge, so it gets another."""
    spec, annotations = body["spec"], body["metadata"].get("annotations") or {}
    ours = {key: text for key, text in annotations.items() if str(key).lower().startswith(OURS)}
    return {
        "apiVersion": body["apiVersion"],
        "kind": body["kind"],
        "metadata": {"name": "ray", "annotations": ours},
        "spec": {
            **_only(spec, ("upgradeStrategy", UNHONOURED)),
            "enableInTreeAutoscaling": True,
            "autoscalerOptions": _only(spec.get("autoscalerOptions"), OF_THE_AUTOSCALER),
            "headGroupSpec": _group(spec.get("headGroupSpec"), OF_A_POD),
            "workerGroupSpecs": [_group(g, OF_A_GROUP) for g in spec.get("workerGroupSpecs") or ()],
        },
    }


def sidecar_config(spec: ClusterSpec, name: str) -> ClusterConfig:
    """`spec` is of a `scaling_part`. A worker's id must not pass for its pod's name."""
    config = spec.config
    types = {
        group: replace(node_type, node_config={}, id_prefix=slug(group))
        for group, node_type in config.worker_types.items()
    }
    warnings = (*config.warnings, *(text for text in spec.ignored if UNHONOURED in text))
    # KubeRay starts the pods, so what we would have added to them is left for the user to add.
    where = "in the `env` of each group's Ray container, above all the head's"
    advice = packing_advice(PACKING, where) if is_packed_by_us(config.head) else ""
    return replace(
        config,
        name=name,
        worker_types=types,
        provider="kuberay",
        warnings=warnings,
        placement_advice=advice,
    )


def _only(fields: object, keys: tuple[str, ...]) -> Json:
    return {k: v for k, v in fields.items() if k in keys} if isinstance(fields, dict) else {}


def _group(raw: Json | None, keys: tuple[str, ...]) -> Json:
    group = _only(raw, keys)
    try:
        template = group["template"]
        ray, *others = template["spec"]["containers"]
        env = [v for v in ray.get("env") or () if not _is_about_security(v)]
        pod = template["spec"] | {"containers": [ray | {"env": env}, *others]}
    except (KeyError, TypeError, ValueError, AttributeError):
        return group  # the reader says what is wrong with it
    return group | {"template": template | {"spec": pod}}


def _is_about_security(variable: Any) -> bool:
    return str(variable["name"]).startswith(SECURITY_VARIABLES)
