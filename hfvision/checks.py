"""`check`: finds all the faults of a dataset's own files in one pass."""

import os
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash
from tqdm.auto import tqdm

from hfvision.codecs.decode import encoded_file
from hfvision.errors import printable
from hfvision.formats.common.images import decoded_row
from hfvision.formats.common.object_checks import find_coinciding_boxes
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Finding, Reporter, ReportMode
from hfvision.formats.registry import SourceDataset
from hfvision.near_copies import NearCopies, thumbnail_of
from hfvision.parallel import parallel_map
from hfvision.shards.schema import Row, image_columns, row_images
from hfvision.targets.registry import task_kind

SHOWN_OF_A_KIND = 10

_Seen = dict[bytes | str, tuple[str, Record]]


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `check`. Printing it shows up to ten findings of each kind.

    Attributes:
        findings: All errors and warnings.
        images: The number of images in each split.
        strict: Whether warnings fail the check too.
    """

    findings: tuple[Finding, ...]
    images: dict[str, int]
    strict: bool

    @property
    def errors(self) -> list[Finding]:
        """The faults that stop a build, or lose an annotation."""
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        """The findings about data that is readable but suspect."""
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def ok(self) -> bool:
        """Whether there is no error and, in a strict check, no warning."""
        return not (self.findings if self.strict else self.errors)

    def to_dict(self) -> dict[str, Any]:
        """Return `ok`, `images`, `errors` and `warnings` as plain values, as `hfvision check --json` prints them."""
        errors = list(map(asdict, self.errors))
        warnings = list(map(asdict, self.warnings))
        return {"ok": self.ok, "images": self.images, "errors": errors, "warnings": warnings}

    def __repr__(self) -> str:
        return as_text(self, SHOWN_OF_A_KIND)


def as_text(report: Report, most: int | None) -> str:
    """Format a report, with at most `most` findings of each kind."""
    groups = defaultdict(list)
    lines = []
    for finding in (*report.errors, *report.warnings):
        groups[finding.severity, finding.kind].append(finding.message)
    for (severity, kind), messages in groups.items():
        shown = messages[:most]
        lines += [f"{severity.capitalize()}: {kind.replace('_', ' ')} ({len(messages)})"]
        lines += [f"  {printable(message)}" for message in shown]
        if len(shown) < len(messages):
            lines.append(f"  ... and {len(messages) - len(shown)} more, which --all shows.")
    counts = ", ".join(f"{split} {count}" for split, count in report.images.items()) or "none"
    return "\n".join([*lines, f"{len(report.errors)} error(s), {len(report.warnings)} warning(s). Images: {counts}."])


class _RecordResult(NamedTuple):
    """One record's result. `digest` is of its image, and empty if that is unreadable. A bare row has no annotation."""

    findings: list[Finding]
    digest: bytes = b""
    is_bare: bool = False
    thumbnail: np.ndarray | None = None


def _check_record(contents: Contents, mode: ReportMode, record: Record) -> _RecordResult:
    report = Reporter(mode)
    with report.catching("bad_annotation", record.place(None)):
        row = decoded_row(record, contents.metainfo, report)
        find_coinciding_boxes(row, record.place, report)
        pictures = row_images(row, ["frames" if "frames" in image_columns(contents.features) else "image"])
        thumbnail = thumbnail_of(row["image"]) if len(contents.splits) > 1 and len(pictures) == 1 else None
        digest = xxhash.xxh3_128_digest(b"".join(pictures))
        return _RecordResult(report.findings, digest, _is_bare(row, contents), thumbnail)
    return _RecordResult(report.findings)


def _is_bare(row: Row, contents: Contents) -> bool:
    kind = task_kind(contents.metainfo)
    if isinstance(row[kind.column], bytes):
        row = row | {kind.column: encoded_file(row[kind.column], row["key"])}
    counts = kind.count(row, contents.metainfo)
    return not counts.labels and not counts.totals.get(kind.column)


def check(
    name: str = "auto",
    data_dir: str | os.PathLike[str] | None = None,
    *,
    strict: bool = False,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Read a dataset as a build would, decode every image, and report everything that is wrong or suspect.

    Args:
        name: The dataset or format, such as "coco_detection". "auto" recognises it from the files.
        data_dir: The folder with the dataset's files. Without it, the official files are downloaded.
        strict: Whether warnings fail the check too. VOC files then also need positive whole coordinates, an object, and
            the fields `folder`, `filename`, `path`, `source/database`, `size` with its `depth`, `segmented`, `pose`,
            `truncated` and `difficult`.
        progress: Whether to show a progress bar.
        **options: The dataset's own options, such as `ann_file`.

    Returns:
        A report with all findings. Print it to see them grouped by kind.

    Example:
        ```python
        report = hfvision.check(data_dir="coco")
        if not report.ok:
            print(report)
        ```
    """
    source = replace(SourceDataset.open(name, data_dir, options), mode="strict" if strict else "check")
    if source.data_dir is None or not source.data_dir.is_dir():
        source.find_files()  # a folder that is not there is the caller's fault, and no finding
    images = {}
    with source.report.catching("unreadable_dataset", source.data_dir or source.name):
        contents = source.contents
        images = {split: len(records) for split, records in contents.splits.items()}
        with tqdm(total=sum(images.values()), desc=source.name, unit=" images", disable=not progress) as bar:
            _check_splits(contents, source.report, bar)
    return Report(_drop_duplicates(source.report.findings), images, strict)


def _drop_duplicates(findings: list[Finding]) -> tuple[Finding, ...]:
    """Drop duplicates, since a flaw may be found in both its file and its row. An error outranks a warning."""
    firsts: dict[object, Finding] = {}
    for finding in findings:
        is_of_a_box = finding.kind == "box_outside" and finding.record
        key = (finding.file, finding.record, finding.kind if is_of_a_box else finding.message)
        if firsts.setdefault(key, finding).severity == "warning" and finding.severity == "error":
            firsts[key] = finding
    return tuple(firsts.values())


def _check_splits(contents: Contents, report: Reporter, bar: tqdm) -> None:
    seen: _Seen = {}
    earlier = NearCopies[tuple[str, Record]]()
    for split, records in contents.splits.items():
        bare = []
        has_annotations = False
        thumbnails = []
        results = parallel_map(partial(_check_record, contents, report.mode), records)
        for record, result in zip(records, results, strict=True):
            bar.update()
            report.findings += result.findings
            if not result.digest:
                continue
            if result.is_bare:
                bare.append(record)
            else:
                has_annotations = True
            similar = None
            if result.thumbnail is not None:
                similar = earlier.find(result.thumbnail)
                thumbnails.append((result.thumbnail, record))
            _report_copy(split, record, result.digest, similar, seen, report)
        for thumbnail, record in thumbnails:
            earlier.add(thumbnail, (split, record))
        # A split for testing is often published without its annotations.
        for record in bare if has_annotations or split not in ("test", "unlabeled") else ():
            message = f"{record.origin} has no annotation. If it shows something, annotate it or take it out."
            report.warning("no_annotation", record.origin, message)


def _report_copy(
    split: str, record: Record, digest: bytes, similar: tuple[str, Record] | None, seen: _Seen, report: Reporter
) -> None:
    """Report an image that was seen before. Roboflow's altered copies share their name before ".rf."."""
    place = record.origin
    stem, is_roboflows, _ = getattr(place, "name", "").partition(".rf.")
    same = seen.setdefault(digest, (split, record))
    namesake = seen.setdefault(stem, (split, record)) if is_roboflows else None
    for first, relation in (
        (same, "is the same image as"),
        (namesake, "seems to be a copy of"),
        (similar, "looks like"),
    ):
        if first and first[0] != split:
            message = f"{place} in {split} {relation} {first[1].origin} in {first[0]}. Keep one of them."
            report.warning("image_in_two_splits", place, message)
            return
    if (original := same[1].origin) != place:
        message = f"{place} is the same image as {original}, also in {split}. Keep one of them."
        report.warning("repeated_image", place, message)
