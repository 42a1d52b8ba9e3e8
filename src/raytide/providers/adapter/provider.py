"""Bare machines from any of Ray's `NodeProvider` classes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raytide import clock as steady_clock
from raytide.model.cloud import Facts
from raytide.model.config import NodeType
from raytide.model.provider import (
    TAG_CLUSTER_NAME,
    TAG_KIND,
    TAG_UID,
    LaunchRequest,
    LaunchResult,
    Machine,
    ProviderContext,
)
from raytide.providers.adapter import preparing
from raytide.providers.adapter.book import Book
from raytide.providers.adapter.failures import Failure
from raytide.providers.adapter.fleet import Fleet
from raytide.providers.adapter.launcher import Launcher
from raytide.providers.adapter.link import Link


class RayCloud:
    """Ray's providers do not list stopped machines, so one that dies simply leaves the list."""

    def __init__(
        self, context: ProviderContext, clock: Callable[[], float] = steady_clock.now
    ) -> None:
        self._link = Link(context.settings, context.cluster_name)
        book = Book(context.state_dir)
        self._fleet = Fleet(self._link, book, context.cluster_uid, clock)
        self._launcher = Launcher(self._link, book, self._fleet, clock)

    @property
    def listing_lag_s(self) -> float:
        return self._link.quirks.listing_lag_s

    def launch(self, request: LaunchRequest) -> Mapping[str, LaunchResult]:
        return self._launcher.launch(request)

    def list(self) -> Sequence[Machine]:
        return [machine for machine in self._fleet.survey() if machine.tags[TAG_KIND] == "worker"]

    def head(self) -> Machine | None:
        heads = [machine for machine in self._fleet.survey() if machine.tags[TAG_KIND] == "head"]
        return min(heads, key=lambda head: (TAG_UID not in head.tags, head.id), default=None)

    def terminate(self, machine_ids: Sequence[str]) -> None:
        if machine_ids:
            self._fleet.terminate(machine_ids)

    def prepare(self, file: Mapping[str, Any]) -> dict[str, Any]:
        prepared = preparing.prepare(self._link, file)
        # Launches need what was filled in, such as Azure's subnet.
        self._link.renew(dict(prepared["provider"]))
        return prepared

    def for_head(self, file: Mapping[str, Any]) -> dict[str, Any]:
        return preparing.for_head(self._link, file)

    def facts(self, node_type: NodeType) -> Facts:
        return preparing.facts(self._link, node_type)

    def clean_up(self) -> Sequence[str]:
        link = self._link
        if link.stops_nodes():  # and they still need their network
            return [
                "Machines were stopped and not deleted, because `provider.cache_stopped_nodes` is "
                "on, and their disks still cost money. Delete those tagged "
                f"{TAG_CLUSTER_NAME}={link.cluster_name} in the cloud's console."
            ]
        try:
            if hasattr(link.provider_class(), "cleanup_cluster_resources"):
                with link.guard("remove the cluster's network and identity"):
                    link.provider().cleanup_cluster_resources()
        except Failure as failure:
            return [f"{failure}. Delete what is left in the cloud's console."]
        return []
