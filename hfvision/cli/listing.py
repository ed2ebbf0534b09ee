"""`hfvision list`."""

import typer

from hfvision.builders.catalog import CATALOG


def list_datasets() -> None:
    """Show every dataset and format with its task, official splits and options."""
    rows = [("NAME", "TASK", "SPLITS", "DOWNLOAD", "OPTIONS")]
    for name, declaration in CATALOG.items():
        splits = declaration.splits or declaration.official_splits({}) or ["as found"]
        download = "yes" if declaration.downloads else "by hand" if declaration.how_to_get else "-"
        rows.append((name, declaration.task, ", ".join(splits), download, ", ".join(declaration.option_types()) or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
