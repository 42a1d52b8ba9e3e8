"""What `up` does: get a head, set it up, and hand it the cluster. Each part can be repeated."""

import hashlib
import json
import secrets
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytide.bootstrap import docker, sync
from raytide.bootstrap.node import home_of
from raytide.bootstrap.shell import Shell, UnreachableError
from raytide.config.facts import completed
from raytide.errors import ClusterError
from raytide.files import write_private
from raytide.local.edits import saved_config
from raytide.local.home import ClusterDir, Record
from raytide.local.remote import install, notes
from raytide.local.remote.head_files import CONFIG, HEAD, KEY, Head, head_node
from raytide.local.remote.notes import Order, Restart
from raytide.local.remote.site import Site, own_file
from raytide.model import provider as tags
from raytide.model.provider import LaunchRequest, Machine, Outcome

HEAD_WITHIN_S, POLL_S = 600.0, 1.0
REFUSALS = (Outcome.NO_CAPACITY, Outcome.OVER_QUOTA, Outcome.REJECTED)


def prepared(directory: ClusterDir, record: Record) -> Site:
    file = own_file(saved_config(directory), record)
    file = Site(directory, record, file=file).cloud.prepare(file)
    notes.write(directory, "prepared", file)
    return Site(directory, record)


def apply(site: Site, order: Order, log: Path) -> str:
    """Returns the digest of the config that the head now has."""
    head = _find_head(site, order)
    shell = replace(site.shell(head), log=log)
    _await_ssh(shell)
    site.remember(head)
    is_ours = install.is_installed(shell, site.uid)
    if order.restart == Restart.NEVER and not is_ours and tags.TAG_UID not in head.tags:
        raise ClusterError(
            "Raytide did not start this head. Leave out --no-restart to restart Ray on it, "
            "or run `raytide monitor` there to keep its work."
        )
    token = _agree_on_token(site, shell)
    config = completed(replace(site.config, worker_types={}), site.cloud.facts)
    node, files = head_node(shell, config, site.cloud, head, token), site.remote.files
    mounts = sync.sources(files, order.working_dir, on_head=False)
    node.send_files(files, mounts)
    keeps_ray = order.restart == Restart.NEVER and shell.read(node.started_file) != ""
    if order.restart == Restart.ONLY and is_ours:
        node.ensure_container(mounts, may_replace=True)
    else:
        node.set_up(mounts, sync.digest(files, mounts, Shell()), may_restart=not keeps_ray)
    install.install(shell, site.uid, site.config)
    digest = _hand_over(site, shell, head, order)
    try:
        if not keeps_ray and (order.restart == Restart.ONLY or not node.has_started()):
            install.call(shell, site.uid, "stop")  # or it would restart Ray as well
            node.start()
    finally:  # workers that run need their controller, whatever became of Ray
        shell.note("starting the controller")
        install.call(shell, site.uid, "start")
    return digest


def push_edit(site: Site, order: Order) -> str:
    """Only the config: the head is neither set up nor restarted."""
    if (head := site.head) is None:
        raise ClusterError("there is no head yet")
    shell = site.shell(head)
    digest = _hand_over(site, shell, head, order)
    install.call(shell, site.uid, "start")
    return digest


def _find_head(site: Site, order: Order) -> Machine:
    cloud, deadline = site.cloud, time.monotonic() + HEAD_WITHIN_S
    if (head := cloud.head()) and head.stopped:
        raise ClusterError(
            f"The head has stopped ({head.detail}). Start it, or run `raytide down`."
        )
    launch = notes.read(site.directory, "launch")
    is_unlisted = launch and time.time() < launch["at"] + cloud.listing_lag_s
    if head is None:
        _launch_head(site, launch["token"] if is_unlisted else f"{site.uid}-{order.id}", deadline)
    while not (head and _can_be_reached(site, head)):
        if time.monotonic() > deadline or (head and head.stopped):
            lack = "It has no public address: is `use_internal_ips` missing?"
            raise ClusterError(f"The head did not come up. {head.detail or lack if head else ''}")
        time.sleep(POLL_S)
        head = cloud.head()
    return head


def _can_be_reached(site: Site, head: Machine) -> bool:
    """A public address may come a little after the machine."""
    is_inside = site.config.provider_settings.get("use_internal_ips")
    return bool(head.address and (head.public_address or is_inside))


def _launch_head(site: Site, token: str, deadline: float) -> None:
    config, claim = site.config, f"head-{token[-8:]}"
    marks = {
        tags.TAG_UID: site.uid,
        tags.TAG_BATCH: token,
        tags.TAG_CLUSTER_NAME: config.name,
        tags.TAG_NODE_NAME: f"ray-{config.name}-head",
        tags.TAG_KIND: "head",
        tags.TAG_NODE_TYPE: config.head.name,
        tags.TAG_FINGERPRINT: config.head.fingerprint,
        tags.TAG_STATUS: "up-to-date",  # or Ray's own commands would not take it for a head
    }
    print("== launching the head", flush=True)
    while True:
        # First, so that a teardown looks for a head that no listing shows yet.
        notes.write(site.directory, "launch", {"token": token, "at": time.time()})
        try:
            result = site.cloud.launch(LaunchRequest(token, config.head, (claim,), marks))[claim]
            outcome, detail = result.outcome, result.detail
        except ClusterError as error:
            outcome, detail = Outcome.UNKNOWN, str(error)
        if outcome is Outcome.LAUNCHED:
            return
        if outcome in REFUSALS or time.monotonic() > deadline:
            raise ClusterError(f"The head cannot be launched: {detail}")
        print(f"trying again: {detail}", flush=True)
        time.sleep(5 * POLL_S)


def _await_ssh(shell: Shell) -> None:
    deadline, said = time.monotonic() + HEAD_WITHIN_S, ""
    while True:
        try:
            shell.ask("true")
            return
        except UnreachableError as error:
            if time.monotonic() > deadline or "host key" in str(error):
                raise
            if said != str(error):
                shell.note(f"waiting: {(said := str(error))}")
            time.sleep(POLL_S)


def _agree_on_token(site: Site, shell: Shell) -> str:
    """The head's wins, since another machine may have started it."""
    path, token = f"{home_of(site.uid)}/token", ""
    if site.remote.uses_token:
        token = shell.read(path) or secrets.token_hex(32)
        shell.write(path, token)
    write_private(site.directory.token, token.encode())
    return token


def _hand_over(site: Site, shell: Shell, head: Machine, order: Order) -> str:
    home, remote = home_of(site.uid), site.remote
    if remote.login.key:
        try:
            key = Path(remote.login.key).expanduser().read_text()
        except OSError as error:
            raise ClusterError(f"{remote.login.key} cannot be read: {error.strerror}") from None
        shell.write(f"{home}/{KEY}", key)
    content = json.dumps(_for_head(site, order), indent=1)
    shell.write(f"{home}/{CONFIG}", content)
    facts = Head(site.config.name, head, remote.ports[0], remote.uses_token)
    shell.write(f"{home}/{HEAD}", facts.text())
    return hashlib.sha256(content.encode()).hexdigest()


def _for_head(site: Site, order: Order) -> dict[str, Any]:
    """Workers get the head's copies of the files, and are reached from it with no proxy."""
    remote, file = site.remote, site.cloud.for_head(site.remote.file)
    auth = {key: value for key, value in file["auth"].items() if not key.startswith("ssh_proxy")}
    if remote.login.key:
        auth["ssh_private_key"] = f"{home_of(site.uid)}/{KEY}"
    mounts = {
        target: docker.on_host(site.uid, target) if remote.head.docker else target
        for target in remote.files.mounts
    }
    # The order makes each digest new, so that `up` can tell this controller from the last.
    return file | {"auth": auth, "file_mounts": mounts, "metadata": {"order": order.id}}
