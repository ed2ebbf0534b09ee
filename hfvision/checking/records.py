"""What can be wrong with one row that a builder has read."""

from typing import NamedTuple

import xxhash

from hfvision.codecs.opening import encoded_file
from hfvision.formats.records.contents import Contents, Record
from hfvision.formats.records.findings import Finding, Purpose, collecting, leaving_out
from hfvision.formats.records.images import decoded_row
from hfvision.shards.schema import Row, image_columns, row_images
from hfvision.targets.table import task_kind


class Checked(NamedTuple):
    """`digest` is of the row's image, and empty if the row cannot be read. A bare row has no annotation."""

    findings: list[Finding]
    digest: bytes = b""
    is_bare: bool = False


def check_record(contents: Contents, purpose: Purpose, record: Record) -> Checked:
    with collecting(purpose) as findings, leaving_out("bad_annotation", record.place(None)):
        row = decoded_row(record, contents.metainfo)
        pictures = row_images(row, ["frames" if "frames" in image_columns(contents.features) else "image"])
        return Checked(findings, xxhash.xxh3_128_digest(b"".join(pictures)), _is_bare(row, contents))
    return Checked(findings)


def _is_bare(row: Row, contents: Contents) -> bool:
    kind = task_kind(contents.metainfo)
    if isinstance(row[kind.column], bytes):
        row = row | {kind.column: encoded_file(row[kind.column], row["key"])}
    counts = kind.count(row, contents.metainfo)
    return not counts.labels and not counts.totals.get(kind.column)
