"""The provider of a monitor's cluster."""

import os
import tempfile

from raytide.files import current_directory
from raytide.local.edits import saved_config
from raytide.local.home import own_environment, uid_for
from raytide.local.remote.ending import release_workers
from raytide.model.config import ClusterConfig
from raytide.model.ledger import Ledger
from raytide.model.provider import Provider, ProviderContext
from raytide.model.ray import RayState
from raytide.monitor.loop import occupied
from raytide.monitor.records import MonitorDir
from raytide.providers import create_cloud, create_provider
from raytide.providers.bootstrapped import Bootstrapped
from raytide.raylink.access import access_to, host_and_port

HEAD_ACCESS = ("RAY_AUTH_TOKEN", "RAY_USE_TLS")


def provider_for(
    directory: MonitorDir, config: ClusterConfig, address: str, ray: RayState
) -> Provider:
    if config.remote is None:
        return create_provider(config.provider, context_for(directory, config, address))
    # We may reach the head on loopback, and workers cannot.
    head = next(node for node in ray.nodes if node.is_head)
    address = host_and_port(head.address, int(address.rpartition(":")[2]))
    context, token = context_for(directory, config, address), access_to("", os.environ).token
    return Bootstrapped(create_cloud(config, context), config, context, token)


def end_workers(directory: MonitorDir) -> Ledger:
    """Of a monitor that is not running. The head is not ours to end."""
    with occupied(directory):
        config = saved_config(directory)
        context = context_for(directory, config, "")
        provider = (
            create_cloud(config, context)
            if config.remote
            else create_provider(config.provider, context)
        )
        return release_workers(directory.store, config, provider, may_lack_claims=False)


def context_for(directory: MonitorDir, config: ClusterConfig, address: str) -> ProviderContext:
    access = {name: os.environ[name] for name in HEAD_ACCESS if name in os.environ}
    return ProviderContext(
        cluster_name=config.name,
        cluster_uid=uid_for(config.name),
        settings=config.provider_settings,
        ray_address=address,
        environment=own_environment(os.environ) | access,
        state_dir=str(directory.workers),
        temp_dir="" if config.remote else _temp_dir(directory),
        working_dir=current_directory(),
    )


def _temp_dir(directory: MonitorDir) -> str:
    link = directory.path / "temp"
    if not (link.exists() and link.stat().st_uid == os.getuid()):  # a reboot clears it
        link.unlink(missing_ok=True)
        link.symlink_to(tempfile.mkdtemp(prefix="raytide-", dir="/tmp"))
    return str(link.readlink())
