"""What a build does about a record that cannot be read."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from hfvision.errors import DataError
from hfvision.formats.files.file import storable
from hfvision.formats.records.contents import Record
from hfvision.formats.records.findings import Finding, collecting, leaving_out
from hfvision.formats.records.images import decoded_row
from hfvision.formats.registry.source import SourceDataset
from hfvision.shards.manifest import Skipped
from hfvision.shards.schema import Row


def readable_rows(source: SourceDataset, records: Iterable[Record], skipped: list[Skipped]) -> Iterator[Row]:
    """If the source skips, each image is decoded to be sure of it, and what is left out is added to `skipped`."""
    for record in records:
        rows = []
        if not source.skips:
            with pointing_to_check(source):
                rows.append(record.load())
        else:
            with collecting("skip") as findings, leaving_out("bad_annotation", record.place(None)):
                rows.append(decoded_row(record))
            skipped += listed(source, findings)
        yield from rows


def listed(source: SourceDataset, findings: Iterable[Finding]) -> list[Skipped]:
    """Without the folder of the data, which is of no use where the shards go."""
    root = f"{source.find_files().root}/"

    def relative(text: str) -> str:
        return storable(text.replace(root, "").replace(root[:-1], "data_dir"))

    return [Skipped(relative(finding.file), finding.record, relative(finding.message)) for finding in findings]


@contextmanager
def pointing_to_check(source: SourceDataset) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        command = f"hfvision check {source.name}"
        if source.data_dir:
            command += f" --data-dir {shlex.quote(str(source.data_dir))}"
        options = " with the same options" if source.options else ""
        skip = "" if source.skips else ", and --on-error skip leaves out images that cannot be read"
        raise DataError(f"{error} `{command}`{options} lists all faults at once{skip}.") from None
