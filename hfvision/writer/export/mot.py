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
        numbers = defaultdict(list)
        tracks: dict[tuple[str, int], int] = {}
        clashing = set()  # the videos in which one id of the source stands for several tracks
        for row in split.rows():
            if not {"video", "frame"} <= row.keys() or (len(row["objects"]["id"]) and "track_id" not in row["objects"]):
                raise DataError(f"{row['key']!r} is no frame of a video with tracks, as MOT needs. Export it as coco.")
            numbers[row["video"]].append(row["frame"])
            objects = row["objects"]
            for source, track in zip(objects.get("source_track_id", ()), objects.get("track_id", ()), strict=False):
                if tracks.setdefault((row["video"], source), track) != track:
                    clashing.add(row["video"])
        places = {video: {frame: n for n, frame in enumerate(sorted(frames), 1)} for video, frames in numbers.items()}
        if repeated := [video for video, frames in numbers.items() if len(frames) > len(places[video])]:
            raise DataError(
                f"The video {repeated[0]!r} has a frame twice. Export it without tiles, repeats and namesakes."
            )
        folders = dict(zip(numbers, (out / split.word / name for name in folder_names(map(str, numbers))), strict=True))
        lines: dict[str, dict[int, str]] = defaultdict(dict)
        facts: dict[str, list[str]] = {}
        told = len(report.renamed)
        for _, row, image in split.write_images(out / split.word, FileNames(), _OTHER_THAN_JPEG):
            report.add_others(row, ("video", "frame"), _FIELDS)
            if (frame := places[video := row["video"]][row["frame"]]) != row["frame"]:
                report.add("the frames are numbered anew, from 1 and without gaps", row["key"])
            (folders[video] / "img1").mkdir(parents=True, exist_ok=True)
            image.rename(folders[video] / "img1" / f"{frame:06d}{image.suffix}")
            lines[video][frame] = _lines(row, frame, "track_id" if video in clashing else "source_track_id")
            stated = [f"imWidth={row['width']}\nimHeight={row['height']}\n", f"imExt={image.suffix}\n"]
            facts[video] = [fact for fact in facts.get(video, stated) if fact in stated]
        del report.renamed[told:]  # no frame is named by its key
        for video, folder in folders.items():
            (folder / "gt").mkdir()
            (folder / "gt/gt.txt").write_text("".join(text for _, text in sorted(lines[video].items())), "utf-8")
            (folder / "gt/labels.txt").write_text("".join(f"{name}\n" for name in split.metainfo.classes), "utf-8")
            head = f"[Sequence]\nname={folder.name}\nimDir=img1\nseqLength={len(lines[video])}\n"
            (folder / "seqinfo.ini").write_text(head + "".join(facts[video]), "utf-8")


def _lines(row: Row, frame: int, id_field: str) -> str:
    lines = []
    for found in stored_objects(row):
        left, top, width, height = found["bbox"]
        box = ",".join(f"{side:.10g}" for side in (left + 1, top + 1, width, height))
        track = found.get(id_field, found["track_id"])
        marks = f"{int(not is_region(found))},{found['category'] + 1},{found.get('visibility', -1)}"
        lines.append(f"{frame},{track},{box},{marks}\n")
    return "".join(lines)
