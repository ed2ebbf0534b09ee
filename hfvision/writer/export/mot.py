"""MOTChallenge: a folder for each video, with its frames and a line for each box. Frames and pixels count from 1."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from hfvision.errors import DataError
from hfvision.shards.schema import Row
from hfvision.writer.export.common import (
    ExportedSplit,
    ExportReport,
    FileNames,
    folder_names,
    is_region,
    stored_objects,
)

_FIELDS = ("track_id", "source_track_id", "visibility")
_OTHER_THAN_JPEG = ("BMP", "GIF", "WEBP", "AVIF", "PPM", "JPEG2000", "TIFF")


def write(splits: Sequence[ExportedSplit], out: Path, report: ExportReport) -> None:
    splits[0].require("MOT", "objects")
    for split in splits:
        _write_split(split, out / split.word, report)


def _write_split(split: ExportedSplit, out: Path, report: ExportReport) -> None:
    new_numbers, clashing = _survey_videos(split)
    names = folder_names(map(str, new_numbers))
    folders = {video: out / name for video, name in zip(new_numbers, names, strict=True)}
    lines: dict[str, dict[int, str]] = defaultdict(dict)
    shared_facts: dict[str, list[str]] = {}  # the lines of seqinfo.ini that hold for all frames of a video
    renamed_before = len(report.renamed)
    for _, row, image in split.write_images(out, FileNames(), _OTHER_THAN_JPEG):
        report.add_others(row, ("video", "frame"), _FIELDS)
        video = row["video"]
        frame = new_numbers[video][row["frame"]]
        if frame != row["frame"]:
            report.add("the frames are numbered anew, from 1 and without gaps", row["key"])
        (folders[video] / "img1").mkdir(parents=True, exist_ok=True)
        image.rename(folders[video] / "img1" / f"{frame:06d}{image.suffix}")
        lines[video][frame] = _lines(row, frame, "track_id" if video in clashing else "source_track_id")
        facts = [f"imWidth={row['width']}\nimHeight={row['height']}\n", f"imExt={image.suffix}\n"]
        shared_facts[video] = [fact for fact in shared_facts.get(video, facts) if fact in facts]
    del report.renamed[renamed_before:]  # no frame is named by its key
    for video, folder in folders.items():
        (folder / "gt").mkdir()
        (folder / "gt/gt.txt").write_text("".join(text for _, text in sorted(lines[video].items())), "utf-8")
        (folder / "gt/labels.txt").write_text("".join(f"{name}\n" for name in split.metainfo.classes), "utf-8")
        head = f"[Sequence]\nname={folder.name}\nimDir=img1\nseqLength={len(lines[video])}\n"
        (folder / "seqinfo.ini").write_text(head + "".join(shared_facts[video]), "utf-8")


def _survey_videos(split: ExportedSplit) -> tuple[dict[str, dict[int, int]], set[str]]:
    """Number each video's frames from 1, and find the videos in which one id of the source has several tracks."""
    frames = defaultdict(list)
    tracks: dict[tuple[str, int], int] = {}
    clashing = set()
    for row in split.rows():
        objects = row["objects"]
        if not {"video", "frame"} <= row.keys() or (len(objects["id"]) and "track_id" not in objects):
            raise DataError(f"{row['key']!r} is no frame of a video with tracks, as MOT needs. Export it as coco.")
        frames[row["video"]].append(row["frame"])
        for source, track in zip(objects.get("source_track_id", ()), objects.get("track_id", ()), strict=False):
            if tracks.setdefault((row["video"], source), track) != track:
                clashing.add(row["video"])
    new_numbers = {}
    for video, numbers in frames.items():
        if len(set(numbers)) < len(numbers):
            raise DataError(f"The video {video!r} has a frame twice. Export it without tiles, repeats and namesakes.")
        new_numbers[video] = {old: new for new, old in enumerate(sorted(numbers), 1)}
    return new_numbers, clashing


def _lines(row: Row, frame: int, id_field: str) -> str:
    lines = []
    for found in stored_objects(row):
        left, top, width, height = found["bbox"]
        box = ",".join(f"{side:.10g}" for side in (left + 1, top + 1, width, height))
        track = found.get(id_field, found["track_id"])
        marks = f"{int(not is_region(found))},{found['category'] + 1},{found.get('visibility', -1)}"
        lines.append(f"{frame},{track},{box},{marks}\n")
    return "".join(lines)
