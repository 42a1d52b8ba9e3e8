"""The link to one head's GCS, over plain grpcio so that each head can have its own token."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc
from ray.core.generated import autoscaler_pb2 as scaling
from ray.core.generated import gcs_service_pb2 as gcs

from raytide.errors import ClusterError
from raytide.model.ray import Drivers, RayReport, RayState
from raytide.raylink import encode
from raytide.raylink.access import TLS_SETTINGS, Access
from raytide.raylink.decode import NodeDecoder, decode_state

AUTOSCALER = "/ray.rpc.autoscaler.AutoscalerStateService/"
TIMEOUT_S = 5.0
DRIVER_CHECK_S = 2.0
RAYS_OWN = "_ray_internal_"  # the start of a namespace
RIVAL_CHECK_S = 5.0
RIVAL_SILENCE_S = 16.0  # three of Ray's own passes
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # The default backs off to two minutes, and a head that returns should be seen at once.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
)


class GcsLink:
    def __init__(self, access: Access, clock: Callable[[], float] = time.monotonic) -> None:
        self._access = access
        self._clock = clock
        self._channel = _open_channel(access)
        self._methods: dict[str, Any] = {}
        self._decoder = NodeDecoder()
        self._forget_head()

    def _forget_head(self) -> None:
        self._head_id = ""
        self._report_version = 0
        self._next_rival_check = 0.0
        self._rival_marks: tuple[object, ...] = (None, None, None)
        self._rival_until = 0.0
        self._drivers = Drivers()
        self._next_driver_check = 0.0

    def close(self) -> None:
        self._channel.close()

    def read(self, with_drivers: bool = False) -> RayState:
        if not self._head_id:
            path = "/ray.rpc.NodeInfoGcsService/GetClusterId"
            reply = self._call(path, gcs.GetClusterIdRequest(), gcs.GetClusterIdReply, "")
            self._head_id = reply.cluster_id.hex()
        head_id = self._head_id
        try:
            if self._clock() >= self._next_rival_check:
                self._look_for_rival(head_id)
            if with_drivers and self._clock() >= self._next_driver_check:
                self._count_drivers(head_id)
            # The request stays empty: a last-seen version above the head's own aborts its GCS.
            reply = self._autoscaler("GetClusterResourceState", head_id)
        except HeadReplacedError:
            self._forget_head()
            raise
        state = decode_state(reply.cluster_resource_state, head_id, self._decoder)
        if not any(node.is_head for node in state.nodes):
            raise ClusterError(f"the head at {self._access.address} has no raylet running")
        drivers = self._drivers if with_drivers else None
        return replace(state, rival=self._clock() < self._rival_until, drivers=drivers)

    def drain(self, head_id: str, node_id: str, message: str) -> str | None:
        if self._hosts_a_driver(head_id, bytes.fromhex(node_id)):
            return "a driver is attached to it"
        reply = self._autoscaler(
            "DrainNode",
            head_id,
            node_id=bytes.fromhex(node_id),
            reason=scaling.DRAIN_NODE_REASON_IDLE_TERMINATION,
            reason_message=message,
        )
        return None if reply.is_accepted else reply.rejection_reason_message or "it is not idle"

    def cordon(self, head_id: str, node_id: str, message: str, deadline: float) -> None:
        self._autoscaler(
            "DrainNode",
            head_id,
            node_id=bytes.fromhex(node_id),
            reason=scaling.DRAIN_NODE_REASON_PREEMPTION,
            reason_message=message,
            deadline_timestamp_ms=max(0, int(deadline * 1000)),
        )

    def report(self, report: RayReport) -> None:
        # An equal version overwrites. Never raising it leaves a rival's reports visible.
        state = encode.autoscaling_state(report, self._report_version)
        self._autoscaler("ReportAutoscalingState", report.head_id, autoscaling_state=state)
        config = encode.cluster_config(report)
        self._autoscaler("ReportClusterConfig", report.head_id, cluster_config=config)

    def _hosts_a_driver(self, head_id: str, node_id: bytes) -> bool:
        """Ray calls such a node idle, yet the driver dies with it."""
        jobs = self._jobs(head_id)
        field = "node_id" if jobs and hasattr(jobs[0].driver_address, "node_id") else "raylet_id"
        return any(getattr(j.driver_address, field) == node_id for j in jobs if not j.is_dead)

    def _count_drivers(self, head_id: str) -> None:
        # The dashboard attaches drivers of its own, which never leave.
        jobs = [j for j in self._jobs(head_id) if not j.config.ray_namespace.startswith(RAYS_OWN)]
        self._drivers = Drivers(attached=sum(not job.is_dead for job in jobs), ever=len(jobs))
        self._next_driver_check = self._clock() + DRIVER_CHECK_S

    def _jobs(self, head_id: str) -> Any:
        request = gcs.GetAllJobInfoRequest(
            skip_submission_job_info_field=True, skip_is_running_tasks_field=True
        )
        path = "/ray.rpc.JobInfoGcsService/GetAllJobInfo"
        return self._call(path, request, gcs.GetAllJobInfoReply, head_id).job_info_list

    def _look_for_rival(self, head_id: str) -> None:
        """Ray's own autoscaler leaves marks, and is running for as long as they keep changing."""
        state = self._autoscaler("GetClusterStatus", head_id).autoscaling_state
        self._report_version = state.autoscaler_state_version
        marks = (
            state.last_seen_cluster_resource_state_version,  # our reports leave it at 0
            self._get(head_id, b"__autoscaling_status"),
            self._get(head_id, b"AutoscalerMetricsAddress"),
        )
        if any(new and new != old for new, old in zip(marks, self._rival_marks, strict=True)):
            self._rival_until = self._clock() + RIVAL_SILENCE_S
        self._rival_marks = marks
        self._next_rival_check = self._clock() + RIVAL_CHECK_S

    def _get(self, head_id: str, key: bytes) -> bytes:
        path = "/ray.rpc.InternalKVGcsService/InternalKVGet"
        reply = self._call(path, gcs.InternalKVGetRequest(key=key), gcs.InternalKVGetReply, head_id)
        return bytes(reply.value)

    def _autoscaler(self, method: str, head_id: str, **fields: Any) -> Any:
        request = getattr(scaling, f"{method}Request")(**fields)
        return self._call(AUTOSCALER + method, request, getattr(scaling, f"{method}Reply"), head_id)

    def _call(self, path: str, request: Any, reply_type: Any, head_id: str) -> Any:
        if path not in self._methods:
            self._methods[path] = self._channel.unary_unary(
                path, type(request).SerializeToString, reply_type.FromString
            )
        # The id keeps a decision made for one head from reaching its successor.
        metadata = self._access.authorization | ({"ray_cluster_id": head_id} if head_id else {})
        try:
            return self._methods[path](request, timeout=TIMEOUT_S, metadata=tuple(metadata.items()))
        except grpc.RpcError as error:
            raise _translate(error, self._access) from None


class HeadReplacedError(ClusterError):
    """The head at this address is no longer the one that the call was meant for."""


def _translate(error: Any, access: Access) -> ClusterError:
    head = f"the head at {access.address}"
    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
        if "WrongClusterID" in (error.details() or ""):
            return HeadReplacedError(f"{head} has restarted")
        return ClusterError(f"{head} does not accept our token")
    if error.code() is grpc.StatusCode.UNAVAILABLE:
        return ClusterError(f"{head} is down, or its TLS settings differ from ours")
    return ClusterError(f"{head} answered {error.code().name}")


def _open_channel(access: Access) -> grpc.Channel:
    if not access.tls:
        return grpc.insecure_channel(access.address, CHANNEL_OPTIONS)
    # Ray's TLS is mutual, and every party uses the same certificate.
    authority, certificate, key = (Path(access.tls[name]).read_bytes() for name in TLS_SETTINGS)
    credentials = grpc.ssl_channel_credentials(authority, key, certificate)
    return grpc.secure_channel(access.address, credentials, CHANNEL_OPTIONS)
