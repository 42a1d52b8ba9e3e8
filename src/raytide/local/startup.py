"""Creates a cluster, or applies a file to one that is up, and waits until it serves."""

import os
import secrets
import shutil
import tempfile
import time
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from raytide import processes
from raytide.errors import ClusterError, UsageError
from raytide.files import last_words, write_private
from raytide.local.edits import check_edit, saved_config
from raytide.local.head import HEAD
from raytide.local.home import ClusterDir, Record, cluster_dirs, unwritable
from raytide.local.ports import choose_ports
from raytide.local.supervisor import CONTROLLER, SUPERVISOR, start_daemon
from raytide.local.view import read_store
from raytide.model.config import ClusterConfig
from raytide.processes import ProcessId
from raytide.providers.process.raystart import has_started
from raytide.raylink.access import tls_from

START_TIMEOUT_S = 300.0
# Not TMPDIR, which is often too long for the paths of Ray's sockets.
TEMP_ROOT = "/tmp"


def create(directory: ClusterDir, config: ClusterConfig, uid: str, owned: bool) -> None:
    """Call with the cluster's lock held. If this raises UsageError, nothing was started."""
    others = [other.read() for other in cluster_dirs()]
    reserved = [p for r in others if r and r.state != "down" for p in r.ports.values()]
    ports = choose_ports(config.provider_settings, reserved)
    tls = {name: str(Path(path).absolute()) for name, path in tls_from(os.environ).items()}
    for name, path in tls.items():
        if not os.access(path, os.R_OK):
            raise UsageError(f"{name} names {path}, which cannot be read.")
    try:
        shutil.rmtree(directory.path, ignore_errors=True)  # what an earlier cluster left to read
        directory.path.mkdir(mode=0o700)
        write_private(directory.config, config.content)
        write_private(directory.token, secrets.token_hex(32).encode())
    except OSError as error:
        raise unwritable(error) from None
    me = ProcessId.of(os.getpid())
    directory.write(
        Record(
            name=directory.name,
            uid=uid,
            source=_watchable(config),
            working_dir=str(Path.cwd()),
            temp_dir=tempfile.mkdtemp(prefix="raytide-", dir=TEMP_ROOT),
            ports=ports,
            head_type=config.head.name,
            head_resources=config.head.resources,
            head_labels=dict(config.head.labels),
            max_workers=config.max_workers,
            created_at=time.time(),
            tls=tls,
            owner=(me.pid, me.started) if owned else None,
        )
    )
    start_daemon(directory, SUPERVISOR)


def apply(directory: ClusterDir, record: Record, config: ClusterConfig) -> None:
    """Call with the cluster's lock held. It also revives a cluster whose daemons have died."""
    if record.owner:
        raise UsageError(
            f"A job's cluster is using the name {record.name}. Wait for it, or change cluster_name."
        )
    check_edit(saved_config(directory), config)
    directory.write(replace(record, source=_watchable(config)))
    write_private(directory.config, config.content)
    if not processes.running(directory.pid_file(SUPERVISOR)):
        Path(record.temp_dir).mkdir(mode=0o700, exist_ok=True)  # a reboot clears it
        if Path(record.temp_dir).lstat().st_uid != os.getuid():
            raise ClusterError(f"{record.temp_dir} is someone else's. Take the cluster down first.")
        start_daemon(directory, SUPERVISOR)


def _watchable(config: ClusterConfig) -> str:
    """A pipe, such as standard input, can be read only once."""
    source = Path(config.source)
    return config.source if source.is_file() and source.parts[1] not in ("dev", "proc") else ""


def await_ready(directory: ClusterDir, is_new: bool) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while True:
        record = directory.read()
        if record is None or record.state != "up":
            raise ClusterError(f"{directory.name} was taken down while it was starting.")
        dead = [role for role in (HEAD, CONTROLLER, SUPERVISOR) if _has_died(directory, role)]
        if dead and is_new:
            cause = last_words(directory.output(dead[0])) or "it was killed"
            raise ClusterError(f"The {dead[0]} of {directory.name} failed to start: {cause}")
        problems = []
        if not dead and has_started(directory.output(HEAD)):
            status, _ = read_store(directory)
            digest = sha256(directory.config.read_bytes()).hexdigest()
            if status.ready and status.config_digest == digest:
                return
            problems = list(status.problems.values())
        if time.monotonic() > deadline:
            cause = " ".join(problems) or last_words(directory.output(dead[0] if dead else HEAD))
            raise ClusterError(f"{directory.name} is not up after {START_TIMEOUT_S:.0f} s. {cause}")
        time.sleep(0.05)


def _has_died(directory: ClusterDir, role: str) -> bool:
    recorded = ProcessId.read(directory.pid_file(role))
    return recorded is not None and recorded.find() is None
