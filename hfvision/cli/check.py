"""`hfvision check`."""

import json
from typing import Annotated

import typer

from hfvision import checking
from hfvision.checking.report import SHOWN_OF_A_KIND, as_text
from hfvision.cli.arguments import DataDir, Name, Progress, dataset_options
from hfvision.cli.messages import plain_messages


def check(
    context: typer.Context,
    name: Name,
    data_dir: DataDir = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too, and demand all VOC fields.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all findings as JSON.")] = False,
    everything: Annotated[bool, typer.Option("--all", help=f"Print more than {SHOWN_OF_A_KIND} of a kind.")] = False,
    progress: Progress = True,
) -> None:
    """Report all that is wrong or suspect in a dataset's own files. Every image is decoded.

    The dataset's own options follow NAME as flags, as for build. The exit code is 1 if there are errors, or with
    --strict any findings.
    """
    with plain_messages():
        options = dataset_options(name, context.args)
        report = checking.check(name, data_dir, strict=strict, progress=progress, **options)
    most = None if everything else SHOWN_OF_A_KIND
    typer.echo(json.dumps(report.to_dict(), indent=2) if as_json else as_text(report, most))
    raise typer.Exit(0 if report.ok else 1)
