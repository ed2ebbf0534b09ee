"""The tasks of `build`: cuts splits into shards, and writes each from the source's records."""

import shlex
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

import msgspec
import xxhash
from datasets import Features, List, Value

from hfvision.codecs.seek_tables import CutOffError, make_seek_table
from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError, DataWarning, Tally
from hfvision.formats.common.file import escape_name
from hfvision.formats.common.images import decoded_row
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Finding, Reporter
from hfvision.formats.registry import SourceDataset
from hfvision.parallel import this_node
from hfvision.shards.manifest import Format, ImageCodec, Skipped
from hfvision.shards.schema import SOURCE_SIZE, Row, image_columns, map_images, row_images
from hfvision.shards.writer import BYTES_PER_ROW, check_sizes, encode_row
from hfvision.targets.base import column_raster
from hfvision.utils import software_versions
from hfvision.writer.max_size import is_too_large, shrink_row
from hfvision.writer.tasks import Job, NewShard, Schema, Staging, Task, TaskResult, hash_facts


@dataclass(frozen=True)
class ImageEncoding:
    """How a build stores images: the codec, and the longest side in pixels."""

    codec: ImageCodec
    max_size: int | None

    def __post_init__(self) -> None:
        if self.codec in ("png", "jpeg") and self.max_size is None:
            raise ValueError(
                f"image_codec {self.codec!r} is for the images that max_size shrinks. Give that too, or choose from: "
                "original, tiled."
            )

    @property
    def keeps_all_bytes(self) -> bool:
        return self.codec == "original" and self.max_size is None

    def features(self, given: Features) -> Features:
        return Features(given | {SOURCE_SIZE: List(Value("int32"))}) if self.max_size else given

    def row(self, row: Row, features: Features, metainfo: Metainfo) -> Row:
        """Shrink and encode a row's images. With "tiled", they are stored upright, as they are read, without loss."""
        images = image_columns(features)
        if self.max_size:
            row[SOURCE_SIZE] = row.get(SOURCE_SIZE) or [row["height"], row["width"]]
        if self.codec != "tiled" and not is_too_large(row, self.max_size):
            check_sizes(row, images)
            return row
        make_seek_table(row["image"], f"The image of {row['key']!r}")  # raises if grey would be stored for a lost part
        row, codec = shrink_row(with_rasters(row, images, metainfo), self.max_size, self.codec)
        return encode_row(row, codec, metainfo.pixels)


def with_rasters(row: Row, columns: Iterable[str], metainfo: Metainfo) -> Row:
    """Replace the image files in these columns of a source's row by rasters, which are not decoded yet."""
    for column in columns:
        read = partial(column_raster, column, name=f"The {column} of {row['key']!r}", metainfo=metainfo)
        row[column] = map_images(read, row[column])
    return row


def plan_shards(contents: Contents, limit: int, container: Format, encoding: ImageEncoding) -> list[Task]:
    """Cut each split into tasks whose shards will have about `limit` bytes."""
    growth = _estimate_growth(contents, encoding)
    plan = []
    for split, records in contents.splits.items():
        starts = []
        size = limit
        for position, record in enumerate(records):
            nbytes = round(record.nbytes * growth) + BYTES_PER_ROW[container]
            if size + nbytes > limit:
                starts.append(position)
                size = 0
            size += nbytes
        for number, ends in enumerate(zip(starts, [*starts[1:], len(records)], strict=True)):
            plan.append(Task(f"{split}-{number:05d}", split, range(*ends)))
    return plan


def _estimate_growth(contents: Contents, encoding: ImageEncoding) -> float:
    """Estimate the ratio of stored bytes to source bytes, from one row of median size."""
    if encoding.keeps_all_bytes:
        return 1.0
    by_size = sorted(chain.from_iterable(contents.splits.values()), key=lambda record: record.nbytes)
    for record in by_size[(len(by_size) - 1) // 2 :]:
        with suppress(DataError):  # the error is raised when its shard is written
            row = encoding.row(record.load(Reporter()), contents.features, contents.metainfo)
            return sum(map(len, row_images(row, image_columns(contents.features)))) / max(record.nbytes, 1)
    return 1.0


class BuildJob(Job):
    """Writes one shard for each task. It pickles small, so a Ray node parses the source again."""

    def __init__(self, source: SourceDataset, container: Format, encoding: ImageEncoding, is_on_ray: bool) -> None:
        self._source = source
        self._container = container
        self._encoding = encoding
        features = source.contents.features.to_dict()
        options = sorted(source.options.items())
        facts = source.name, options, features, container, encoding, source.skips, software_versions()
        self.settings = hash_facts(facts)
        # A fingerprint that never matches has every kept shard compared row by row.
        self._fingerprint = uuid.uuid4().hex if source.has_users_reader else source.fingerprint()
        self._portable_fingerprint = source.portable_fingerprint() if is_on_ray else ""

    def stamp(self, task: Task) -> str:
        return hash_facts((self._fingerprint, task.rows))

    def run(self, task: Task, staging: Staging, earlier: TaskResult | None) -> TaskResult:
        contents = self._source.contents
        reader = _RecordReader(self._source, task)
        features = self._encoding.features(contents.features)
        schema = Schema(contents.metainfo, features.to_dict(), contents.frames)
        if earlier:
            # Often one bad file was mended. Any file may bear on any row, so only the rows tell if it did on these.
            for _ in reader.rows():
                staging.advance(0)
            if reader.digest.hexdigest() == earlier.digest:
                staging.advance(len(task.rows))
                return reader.result(msgspec.structs.replace(new, schema=schema) for new in earlier.new_shards)
            reader = _RecordReader(self._source, task)

        def stored_rows() -> Iterator[Row]:
            count = 0
            for row in reader.rows():
                yield self._encoding.row(row, features, contents.metainfo)
                staging.advance(1)
                count += 1
            staging.advance(len(task.rows) - count)

        try:
            rows = stored_rows()
            if (first := next(rows, None)) is None:
                return reader.result([])
            shard, summary = staging.add_shard(task.name, self._container, features, chain([first], rows))
        except CutOffError:
            with suggest_check(self._source):
                raise
        shard = msgspec.structs.replace(shard, arrays=contents.arrays)
        return reader.result([NewShard(task.split, shard, schema, summary, not self._source.has_users_reader)])

    def check_node(self) -> None:
        remedy = "Every node needs the same files at the same path, with the same modification times."
        try:
            with warnings.catch_warnings(action="ignore", category=DataWarning):  # the driver has given them
                fingerprint = self._source.portable_fingerprint()
        except (DataError, OSError) as error:
            raise DataError(f"{this_node()} cannot read the data: {error} {remedy}") from None
        if fingerprint != self._portable_fingerprint:
            where = self._source.data_dir or "the downloads"
            raise DataError(f"{this_node()} sees other data in {where} than the driver. {remedy}")


class _RecordReader:
    """One pass over a task's records. It keeps a digest of their rows, what it left out, and its remarks."""

    def __init__(self, source: SourceDataset, task: Task) -> None:
        self._source = source
        self._task = task
        self.digest = xxhash.xxh3_128()
        self.skipped: list[Skipped] = []
        self.remarks = Tally()

    def rows(self) -> Iterator[Row]:
        records = self._source.contents.splits[self._task.split]
        for position in self._task.rows:
            if (row := self._row(records[position])) is not None:
                self.digest.update(msgspec.msgpack.encode(row, enc_hook=lambda array: array.tolist()))
                yield row

    def result(self, new_shards: Iterable[NewShard]) -> TaskResult:
        return TaskResult(tuple(new_shards), tuple(self.skipped), self.remarks, self.digest.hexdigest())

    def _row(self, record: Record) -> Row | None:
        """Read a record, or return None to skip it. Where faults are skipped, the image is decoded to find them."""
        report = Reporter(self._source.mode, self.remarks)
        with suggest_check(self._source), report.catching("bad_annotation", record.place(None)):
            if self._source.skips:
                return decoded_row(record, self._source.contents.metainfo, report)
            return record.read(report)
        self.skipped += list_skipped(self._source, report.findings)
        return None


def list_skipped(source: SourceDataset, findings: Iterable[Finding]) -> list[Skipped]:
    """Turn findings into the manifest's entries. The data folder is cut from paths, since shards travel elsewhere."""
    root = f"{source.find_files().root}/"

    def relative(text: str) -> str:
        return escape_name(text.replace(root, "").replace(root[:-1], "data_dir"))

    return [Skipped(relative(finding.file), finding.record, relative(finding.message)) for finding in findings]


@contextmanager
def suggest_check(source: SourceDataset) -> Iterator[None]:
    """Add to a DataError the `hfvision check` command that lists all of the source's faults."""
    try:
        yield
    except DataError as error:
        command = f"hfvision check {source.name}"
        if source.data_dir:
            command += f" --data-dir {shlex.quote(str(source.data_dir))}"
        options = " with the same options" if source.options else ""
        skip = ", and --on-error skip leaves out images that cannot be read" if error.skippable else ""
        advice = f"`{command}`{options} lists all faults at once{skip}."
        raise DataError(f"{source.with_other_format(error)} {advice}") from None
