"""Finds all the faults of a dataset in one pass."""

import os
from collections import defaultdict
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from hfvision.checking.records import check_record
from hfvision.checking.report import Report
from hfvision.formats.records.contents import Contents, Record
from hfvision.formats.records.findings import Finding, Purpose, collecting, leaving_out, note
from hfvision.formats.registry.source import SourceDataset
from hfvision.parallel import parallel_map

_Seen = dict[bytes | str, tuple[str, Record]]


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
    source = SourceDataset.open(name, data_dir, options)
    if source.data_dir is None or not source.data_dir.is_dir():
        source.find_files()  # a folder that is not there is the caller's fault, and no finding
    purpose: Purpose = "strict" if strict else "check"
    images = {}
    with collecting(purpose) as findings, leaving_out("unreadable_dataset", source.data_dir or source.name):
        contents = source.contents
        images = {split: len(records) for split, records in contents.splits.items()}
        with tqdm(total=sum(images.values()), desc=source.name, unit=" images", disable=not progress) as bar:
            _check_splits(contents, purpose, findings, bar)
    return Report(_once_each(findings), images, strict)


def _once_each(findings: list[Finding]) -> tuple[Finding, ...]:
    """Drop duplicates, since a flaw may be found in both its file and its row. An error outranks a warning."""
    firsts: dict[object, Finding] = {}
    for finding in findings:
        is_of_a_box = finding.kind == "box_outside" and finding.record
        key = (finding.file, finding.record, finding.kind if is_of_a_box else finding.message)
        if firsts.setdefault(key, finding).severity == "warning" and finding.severity == "error":
            firsts[key] = finding
    return tuple(firsts.values())


def _check_splits(contents: Contents, purpose: Purpose, findings: list[Finding], bar: tqdm) -> None:
    seen: _Seen = {}
    for split, records in contents.splits.items():
        bare: dict[bool, list[Record]] = defaultdict(list)
        results = parallel_map(partial(check_record, contents, purpose), records)
        for record, checked in zip(records, results, strict=True):
            bar.update()
            findings += checked.findings
            if checked.digest:
                bare[checked.is_bare].append(record)
                _report_twin(split, record, checked.digest, seen)
        _report_bare(split, bare[True], whole_split=not bare[False])


def _report_twin(split: str, record: Record, digest: bytes, seen: _Seen) -> None:
    """Roboflow's altered copies of an image keep its name before ".rf.", and belong into one split."""
    place = record.place(None)
    stem, is_roboflows, _ = getattr(place, "name", "").partition(".rf.")
    for key, relation in ((digest, "is the same image as"), (is_roboflows and stem, "seems to be a copy of")):
        if key and (first := seen.setdefault(key, (split, record)))[0] != split:
            message = f"{place} in {split} {relation} {first[1].place(None)} in {first[0]}. Keep one of them."
            note("image_in_two_splits", place, message)
            return
    if (original := seen[digest][1].place(None)) != place:
        note("repeated_image", place, f"{place} is the same image as {original}, also in {split}. Keep one of them.")


def _report_bare(split: str, records: list[Record], whole_split: bool) -> None:
    if whole_split and split in ("test", "unlabeled"):
        return  # such a split is often published without its annotations
    for place in (record.place(None) for record in records):
        note("no_annotation", place, f"{place} has no annotation. If it shows something, annotate it or take it out.")
