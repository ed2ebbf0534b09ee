"""DOTA: a text file for each image, with the four corners, the class and the difficulty of each object."""

import re
from collections.abc import Sequence
from pathlib import Path

from hfvision.formats.common.class_names import distinct_names
from hfvision.formats.common.objects import box_ring
from hfvision.formats.common.report import Reporter
from hfvision.formats.dota import infer_classes
from hfvision.writer.export.common import ExportedSplit, ExportReport, FileNames, single_objects


def write(splits: Sequence[ExportedSplit], out: Path, report: ExportReport) -> None:
    splits[0].require("DOTA", "objects")
    classes = splits[0].metainfo.classes
    used = set()
    names = distinct_names((re.sub(r"\s+", "-", name) for name in classes), "The export", Reporter())
    report.add_renamed("a class is renamed, since a name is one word", classes, names)
    for split in splits:
        labels = out / split.word / "labelTxt"
        labels.mkdir(parents=True)
        for number, row, image in split.write_images(out / split.word / "images", FileNames()):
            report.add_others(row, (), ("corners", "difficult"))
            report.add_ids(row, number, split.metainfo)
            lines = []
            for found in single_objects(row, report):
                corners = found.get("corners") or box_ring(found["bbox"])
                difficult = found["difficult"] if found.get("difficult") in (1, 2) else 0
                name = names[found["category"]]
                used.add(name)
                lines.append(f"{' '.join(map(repr, map(float, corners)))} {name} {int(difficult)}\n")
            (labels / f"{image.stem}.txt").write_bytes("".join(lines).encode())
    if infer_classes(used) != names:
        report.add("the order of the classes, and those without objects, are left out", names[0])
