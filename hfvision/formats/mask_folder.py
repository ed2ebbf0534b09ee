"""Images with their masks or their depth maps, in two folders or in one, paired by name."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from typing import Annotated

import msgspec
import numpy as np
from datasets import ClassLabel, Image

from hfvision.data.metainfo import Color, Metainfo, RasterRole
from hfvision.errors import DataError
from hfvision.formats.common.class_names import ClassesOption, Palette, distinct_names, given_classes
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import Derived, File
from hfvision.formats.common.file_tree import FileTree, Fit, Listing
from hfvision.formats.common.images import RowImage, Sample, encode_png, image_contents, stays_in_place
from hfvision.formats.common.mask_files import MaskPixels, black_and_white, read_mask, value_counts
from hfvision.formats.common.masks import MASKS_PROBED, WHITE_REMEDY, MaskRules, mask_values, semantic_contents
from hfvision.formats.common.pairs import FilePairs, Pair
from hfvision.formats.common.parsers import read_lines, whole_number
from hfvision.formats.common.raster_pairs import (
    MASK_WORDS,
    RasterFolders,
    Rasters,
    find_rasters,
    has_rasters,
    raster_column,
)
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.split_lists import PairFinder, apply_loose_lists
from hfvision.formats.common.splits import DEPTH_WORDS, PathOption, by_split, split_of
from hfvision.formats.common.tables import Table
from hfvision.shards.schema import Row

_Value = Annotated[int, msgspec.Meta(ge=0, lt=2**16)]
_TWO_CLASSES = ("background", "foreground")


def read_masks(
    files: FileTree,
    *,
    img_dir: PathOption = None,
    ann_dir: PathOption = None,
    img_suffix: str | None = None,
    seg_map_suffix: str | None = None,
    ann_file: PathOption = None,
    classes: ClassesOption = None,
    palette: Palette = None,
    reduce_zero_label: bool = False,
    label_map: dict[_Value, _Value] | None = None,
    ignore_index: _Value | None = None,
    threshold: Annotated[int, msgspec.Meta(ge=1, le=255)] | None = None,
    rasters: Rasters = None,
    raster_kinds: dict[str, RasterRole] | None = None,
) -> Contents:
    """Read images with semantic masks. What the options leave open about their values, the first masks tell."""
    names = given_classes(files, classes, "class_names.txt", "classes.txt", "label_names.txt")
    if not names:
        names, listed_colors = _read_class_tables(files)
        palette = palette or listed_colors
    if threshold is not None:
        if label_map or reduce_zero_label or palette or ignore_index is not None or len(names) not in (0, 2):
            raise DataError(
                "threshold makes two classes of grey masks. Give two classes or none, and no palette, label_map, "
                "ignore_index or reduce_zero_label."
            )
        names = names or _TWO_CLASSES
    if palette and len(palette) != len(names):
        raise DataError(f"palette has {len(palette)} colours for {len(names)} classes. Give one for each of `classes`.")
    colors = tuple(palette or ())
    rules = MaskRules(names, colors, reduce_zero_label, label_map, ignore_index, threshold, follows_colors=True)
    further = RasterFolders(files, rasters, raster_kinds or {})
    folders = {"img_dir": img_dir, "ann_dir": ann_dir}
    pairs = find_rasters(files, MASK_WORDS, folders, img_suffix, seg_map_suffix, further.locations)
    pairs = _join_further_masks(pairs)
    splits = _read_listed_pairs(files, pairs, ann_file) if ann_file else apply_loose_lists(pairs).annotated_splits()
    if label_map is None and not palette:
        in_turn = (pair for pairs in zip_longest(*splits.values()) for pair in pairs if pair)
        masks = (pair.annotation for pair in in_turn if pair.annotation)
        rules = _learn_from_first(files, masks, rules)
    return semantic_contents(files, splits, rules, further)


def _join_further_masks(pairs: FilePairs) -> FilePairs:
    """Join masks such as 7_mask_1.png, which has a further object, to 7_mask.png."""
    masks = {(mask.folder, mask.stem): mask for image, mask, _ in pairs if mask and mask.stem != image.stem}
    further = defaultdict(list)
    for file in (*pairs.orphans, *(pair.image for pair in pairs if not pair.annotation)):
        if mask := masks.get((file.folder, re.sub(r"(?<=[A-Za-z])[_-]?\d+$", "", file.stem))):
            further[mask].append(file)
    taken = set(chain(*further.values()))
    pairs.files.report.account_for(*taken)

    def joined(pair: Pair) -> Pair:
        if (mask := pair.annotation) is None or mask not in further:
            return pair
        return pair._replace(annotation=replace(mask, member=Derived(partial(_union, [mask, *further[mask]]))))

    found = [(split, joined(pair)) for split, pair in pairs.found if pair.image not in taken]
    return replace(pairs, found=found, orphans=[file for file in pairs.orphans if file not in taken])


def _union(files: list[File]) -> bytes:
    """Return a PNG of what any of these masks shows. They must have one size and one value beside 0."""
    planes = [mask_values(MaskPixels(read_mask(file).with_white_as_255()), file) for file in files]
    subject = f"{' and '.join(map(str, files))} are masks of one image"
    if len({plane.shape for plane in planes}) > 1:
        raise DataError(f"{subject}, but differ in size. Bring them to the size of the image.")
    if np.count_nonzero(np.unique(planes)) > 1:
        raise DataError(f"{subject}, and have several classes. Paint them into one mask.")
    return encode_png(np.max(planes, axis=0))


def _read_listed_pairs(files: FileTree, pairs: FilePairs, ann_file: PathOption) -> dict[str, list[Pair]]:
    """Return the pairs that the user's lists name. A single list's name may tell its split."""
    finder = PairFinder(pairs)
    if isinstance(ann_file, dict):  # one list may serve several splits
        lists = [(files.file_option("ann_file", path), name) for name, path in by_split("ann_file", ann_file).items()]
    else:
        file = files.file_option("ann_file", str(ann_file))
        named = split_of(file.stem)
        lists = [(file, "train" if named in (None, "trainval") else str(named))]
    splits = {}
    for file, split in lists:
        listed = finder.read_list(read_lines(file), files.report, split_of(file.stem))
        for line, pair in listed.items():
            if not pair.annotation:
                message = f"{line} names {pair.image}, which has no mask. Add it, or take the line out."
                files.report.error("no_annotation", line, message)
        splits[split] = [pair for pair in listed.values() if pair.annotation]
    return splits


def _read_class_tables(files: FileTree) -> tuple[tuple[str, ...], list[Color]]:
    """Read Roboflow's tables of pixel values and classes, one for each split, or a table of names and r, g, b."""
    names: dict[int, str] = {}
    colors: dict[int, Color] = {}
    for file in files.named("_classes.csv", "class_dict.csv", "label_class_dict.csv"):
        table = Table(file, files.report, ("pixel_value", "class", "name", "r", "g", "b"))
        has_colors = table.header[1:4] == ["r", "g", "b"]
        for number, (line, row) in enumerate(table if has_colors or table.header == ["pixel_value", "class"] else ()):
            name = row[table.header[0] if has_colors else "class"]
            value = number if has_colors else whole_number(row["pixel_value"], line)
            red, green, blue = (whole_number(row.get(band, "0"), line) for band in "rgb")
            if not 0 <= value < 2**16 or not 0 <= min(red, green, blue) <= max(red, green, blue) < 2**8:
                raise DataError(f"{line} has a pixel value outside 0 to 65535, or a colour beyond 255. Correct it.")
            if names.setdefault(value, name) != name:
                raise DataError(
                    f"{line} has {name!r} for the pixel value {value}, which is {names[value]!r} elsewhere. "
                    "Export all splits together, or build each into a folder of its own."
                )
            colors |= {value: (red, green, blue)} if has_colors else {}
    listed = (names.get(value, str(value)) for value in range(max(names, default=-1) + 1))
    return distinct_names(listed, files.root, files.report), list(colors.values())


def _learn_from_first(files: FileTree, masks: Iterable[File], rules: MaskRules) -> MaskRules:
    """Add to the rules what the first masks show. Those of one value tell little, so more are read for them."""
    counts = {}
    colors: dict[int, Color] = {}
    may_be_binary = len(rules.classes) in (0, 2) and not (rules.threshold or rules.reduce_zero_label)
    telling = 0
    for file in (file for file in masks if not stays_in_place(file, files.options)):
        with suppress(DataError):  # reported when its row is read
            mask = read_mask(file, brightness=rules.threshold is not None)
            counts[file] = value_counts(mask.with_white_as_255() if may_be_binary else mask.values)
            colors = {**mask.colors, **colors}
        telling += file not in counts or int(np.count_nonzero(counts[file])) > 1
        if telling == MASKS_PROBED:
            break
    rules = replace(rules, first_colors=colors)
    return _keep_foreground(counts, rules, files.report) if rules.void is None else rules


def _keep_foreground(probed: dict[File, np.ndarray], rules: MaskRules, report: Reporter) -> MaskRules:
    """Return rules that make two classes of black and white masks. Refuse masks that would lose their foreground."""
    counts = list(probed.values())
    first = next(iter(probed), None)
    subject = f"{first} and the masks after it"
    if rules.threshold is not None:
        if any(count[1:].any() for count in counts) and not any(count[rules.threshold :].any() for count in counts):
            problem = f"are darker than threshold={rules.threshold} all over, so they have no foreground. Lower it."
            report.error("mask_value", first, f"{subject} {problem}", whole_file=True)
    elif {tuple(np.flatnonzero(count[1:]) + 1) for count in counts} - {()} == {(1,), (255,)} and len(rules.classes) < 3:
        message = f"Some of {subject} hold only 0 and 1, and the others only 0 and 255."
        remedy = "If both are the foreground, give label_map={255: 1}. If 255 is no class, set ignore_index=255."
        report.error("mask_value", first, f"{message} {remedy}", whole_file=True)
    elif how := black_and_white(counts, len(rules.classes)):
        is_sharp = not any(count[1:255].any() for count in counts)
        message = f"{subject} {how}, and 255 marks pixels of no class. {WHITE_REMEDY}"
        if is_sharp and len(rules.classes) in (0, 2) and not rules.reduce_zero_label:
            return replace(rules, classes=rules.classes or _TWO_CLASSES, label_map={255: 1}, is_binary=True)
        if is_sharp and len(rules.classes) > 2:  # later masks may have the other classes
            report.warning("mask_value", first, message)
        else:
            report.error("mask_value", first, message, whole_file=True)
    return rules


def read_depth(files: FileTree, *, image_dir: PathOption = None, depth_dir: PathOption = None) -> Contents:
    """Read images with depth maps and no labels. Each map becomes the raster `depth`."""

    def columns(depth: File, image: RowImage) -> Row:
        return {"label": None, "depth": raster_column(depth, "depth", files.options, image)}

    pairs = apply_loose_lists(find_rasters(files, DEPTH_WORDS, {"image_dir": image_dir, "depth_dir": depth_dir}))
    splits = {
        split: [Sample(image, partial(columns, depth), extra_bytes=depth.size) for image, depth, _ in found if depth]
        for split, found in pairs.annotated_splits().items()
    }
    metainfo = Metainfo(task="classification", rasters=(("depth", "depth"),))
    return image_contents(files, metainfo, splits, {"label": ClassLabel(names=[]), "depth": Image()})


def _sniff_depth(listing: Listing) -> Fit:
    return Fit.MASKS.when(has_rasters(listing.files, DEPTH_WORDS) and not has_rasters(listing.files, MASK_WORDS))


def _sniff_masks(listing: Listing) -> Fit:
    return Fit.MASKS.when(has_rasters(listing.files, MASK_WORDS))


DATASETS = {
    "segmentation_folder": Declaration(read_masks, "semantic", sniff=_sniff_masks, passes_over=r"_viz\.png$"),
    "depth_folder": Declaration(read_depth, "depth", sniff=_sniff_depth),
}
