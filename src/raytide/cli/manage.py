"""Commands that start, stop and enter a lasting cluster."""

import os
import signal
import sys
from pathlib import Path

import typer

from raytide.cli import finding, render
from raytide.cli.terminal import Progress, plain
from raytide.errors import UsageError
from raytide.local import home
from raytide.local.cluster import Cluster, locate
from raytide.model.text import plural


def confirm(question: str, yes: bool) -> None:
    """Only a person at a terminal is asked; a script has said what it wants."""
    if not yes and sys.stdin.isatty():
        typer.confirm(question, abort=True, err=True)


def up(file: Path, yes: bool) -> None:
    from raytide.cli.offline import limits, load

    config = load(file)
    record = home.cluster_dir(config.name).read()
    running = record is not None and record.state == "up"
    action = f"Apply {file} to the running cluster" if running else "Start"
    confirm(f"{action} {config.name}, with {limits(config)}?", yes)
    with Progress() as progress:
        progress.stage(f"Applying {file}" if running else f"Starting {config.name}")
        cluster = Cluster.up(config)
    render.show(render.status_page(cluster.status()))
    if not running:
        name = cluster.name
        print(
            f"\nRun work with `raytide exec {name} -- CMD`. End it with `raytide down {name}`.",
            file=sys.stderr,
        )


def down(name_or_file: str, yes: bool) -> None:
    directory = locate(name_or_file)
    if (monitor := finding.monitored(name_or_file)) and (monitor.pid or not directory.read()):
        raise UsageError(
            f"{monitor.name} was not started by Raytide, only watched by `raytide monitor`. "
            "Take it down the way that it was started."
        )
    if directory.read() is None and Path(name_or_file).is_file():
        render.show(f"{directory.name} is not up.")
        return
    cluster = Cluster.find(name_or_file)
    if not yes and sys.stdin.isatty() and (status := cluster.status())["state"] != "down":
        busy = sum(node["state"] == "busy" for node in status["nodes"])
        workers = plural(len(status["nodes"]), "worker")
        confirm(f"Take {cluster.name} down, with {workers} ({busy} busy)?", yes)
    with Progress() as progress:
        progress.stage(f"Taking {cluster.name} down")
        bill = cluster.down()
    if bill is None:
        render.show(f"{cluster.name} is not up.")
    else:
        render.show(f"{cluster.name} is down.\n\n{render.bill(bill)}")


def execute(name_or_file: str, command: list[str]) -> None:
    environment = home.own_environment(os.environ) | Cluster.find(name_or_file).environment
    if (record := locate(name_or_file).read()) and record.head_pod:
        from raytide.local.head_pod import within

        command, settings = within(record, command, sys.stdin.isatty())
        environment = dict(os.environ) | settings
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        print(f"raytide: cannot run {plain(command[0])}: {cause}", file=sys.stderr)
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
