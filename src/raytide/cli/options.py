"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

File = Annotated[Path, typer.Argument(metavar="FILE", help="A cluster file.", readable=False)]
ClusterName = Annotated[
    str, typer.Argument(metavar="CLUSTER", help="A cluster's name, or its file.")
]
Command = Annotated[list[str], typer.Argument(metavar="-- CMD...", help="The command to run.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Namespace = Annotated[
    str | None,
    typer.Option("--namespace", "-n", metavar="NAME", help="It is the operator's, there."),
]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="A context of your kubeconfig.")]
