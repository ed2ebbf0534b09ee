"""Accounts for the files that a reader has not taken: each is known clutter, or is named to the user."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from hfvision.errors import DataError
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, excerpt
from hfvision.formats.common.images import encode_png, image_files, image_row, missing_package
from hfvision.formats.common.mask_files import looks_like_mask
from hfvision.formats.common.raster_pairs import MASK_WORDS
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import DEPTH_WORDS, split_of
from hfvision.shards.schema import Row

_CLUTTER = re.compile(
    r"(^|/)(readme|licen[cs]e|copying|citation|changelog|authors|notice|requirements|sources?|\w*sums?)\b[^/]*$"
    r"|(^|/)(\w*class(es|_names)|labels|flags|label_?map|words|wnids)\.(txt|pbtxt)$"
    r"|(^|/)(dataset[_-](infos?|metadata)\.json|sample_?submission\.csv)$"
    r"|\.(md|rst|html?|pdf|docx?|pptx?|py|ipynb|sh|bat|m|r|js|cfg|toml|ya?ml|log|cache|bak|db|url|lnk|names|data|md5"
    r"|pth?|onnx|ckpt|weights|safetensors|aux\.xml|ovr)$"
)
_UNREAD_IMAGE = re.compile(
    r"\.(hei[cf]|hif|dcm|dicom|jxl|j2k|jpx|exr|hdr|psd|tga|pcx|pbm|pnm|dib|svg|nii|ndpi|mrxs|czi|fits"
    r"|dng|cr[23]|nef|arw|orf|rw2|raf)"
)
_ANNOTATION_SUFFIXES = (".geojson", ".gpkg", ".shp", ".mat", ".npy", ".npz", ".parquet", ".xlsx", ".cls", ".odgt")
_TEXT_SUFFIXES = (".json", ".jsonl", ".xml", ".txt", ".csv", ".tsv", ".pts")
_GEOMETRY = re.compile(
    r"""(-?[\d.]+[,; \t]+){3}-?\d|["<](b?box|bndbox|coordinates|points|polygon|regions?|x\d?)\b""", re.I
)
_FILES_PROBED = 50
_FIRST_ADDED_ID = 2**40  # far from the ids that a source gives


def warn_of_unread_images(files: FileTree) -> None:
    """Report the images of types that are not read, unless a converted copy lies beside them."""
    unread = [file for file in files if _UNREAD_IMAGE.fullmatch(file.suffix)]
    images = {(file.folder, file.stem) for file in image_files(files)} if unread else set()
    if lost := [file for file in unread if (file.folder, file.stem) not in images]:
        message = f"Left out {len(lost)} image(s) of a type that is not read, such as {lost[0]}."
        files.report.account_for(*lost)
        files.report.warning("left_out", lost[0], message + (package_hint(lost) or " Convert them to PNG or JPEG."))


def package_hint(files: Iterable[File]) -> str:
    """Return a sentence that names a package with which more of the files would be read, or ""."""
    missing = ((file.suffix, package) for file in files if (package := missing_package(file)))
    return "".join(f" To read {suffix} files, run `pip install {package}`." for suffix, package in islice(missing, 1))


def left_over(files: FileTree, passes_over: str) -> list[File]:
    """Return the files that nobody has accounted for. A file beside a picture of its name, as a cache is, is a copy."""
    accounted = files.report.accounted
    rest = {file.location: file for file in files.with_outside() if file.location not in accounted}.values()
    taken = {location.rpartition(".")[0] for location in accounted}

    def is_known(file: File) -> bool:
        is_copy = _UNREAD_IMAGE.fullmatch(file.suffix) and file.location.rpartition(".")[0] in taken
        return is_known_clutter(file) or bool(is_copy or (passes_over and re.search(passes_over, file.path.lower())))

    return [file for file in rest if not is_known(file)]


def is_known_clutter(file: File) -> bool:
    return bool(_CLUTTER.search(file.path.lower()))


def find_annotations(files: FileTree, rest: Iterable[File], has_classes: bool = False) -> tuple[File, str] | None:
    """Find a file among `rest` that looks like annotations, or else a mask or a depth map. Return it with a remedy."""
    images = image_files(files)
    stems = {image.stem for image in images}
    by_suffix = defaultdict(list)
    for file in set(rest) - set(images):
        by_suffix[file.suffix].append(file)
    for file in sorted((f for found in by_suffix.values() for f in sorted(found, key=str)[:_FILES_PROBED]), key=str):
        if not file.size and file.suffix in _TEXT_SUFFIXES and file.suffix != ".txt" and not has_classes:
            return file, f"{file} is empty. If it should have annotations, export it again"
        if _looks_like_annotations(file, stems):
            problem = f"{file} looks like annotations, in a format that is not known, or is damaged"
            return file, f"{problem}. Convert them to one of `hfvision list`"
    for_masks = "segmentation_folder, with img_dir and ann_dir or with img_suffix and seg_map_suffix"
    for_depth = "depth_folder, with image_dir and depth_dir"
    if suspect := _find_marked(images, DEPTH_WORDS, in_folders=True):
        return suspect, f"{suspect} looks like a depth map. Name {for_depth}"
    if suspect := _find_marked(images, MASK_WORDS, in_folders=False) or _find_mask(images):
        return suspect, f"{suspect} looks like a mask. Name {for_masks}"
    if suspect := _find_png_beside_jpeg(images):
        problem = f"{suspect} and the other PNGs each have a JPEG of their name, so they may be masks or depth maps"
        return suspect, f"{problem}. Name {for_masks}, or {for_depth}"
    return None


def refuse_annotations(files: FileTree, rest: Iterable[File], has_classes: bool) -> None:
    """Refuse a folder that `auto` would read as classes, if anything in it looks like annotations or masks."""
    if found := find_annotations(files, rest, has_classes):
        suspect, problem = found
        remedy = f"To read {files.root} as folders of classes all the same, name image_folder in place of auto."
        files.report.error("unreadable_dataset", suspect, f"{problem}. {remedy}", whole_file=True)


def _looks_like_annotations(file: File, stems: Collection[str]) -> bool:
    if file.suffix not in _TEXT_SUFFIXES:
        return file.suffix in _ANNOTATION_SUFFIXES
    text = excerpt(file)
    words = (word.rstrip(".") for word in re.findall(r"[\w.-]+", text) if not word.isdecimal())
    named = {word for word in words if word.partition(".")[0] in stems}
    may_be_prose = file.suffix == ".txt" and len(named) == 1 and min(named).isalpha()
    return file.name.partition(".")[0] in stems or bool(_GEOMETRY.search(text)) or (bool(named) and not may_be_prose)


def _find_mask(images: list[File]) -> File | None:
    """Find a picture of few values that has the number or the name of a photo, in a series of such pictures."""
    series = defaultdict(list)
    for image in images:
        has_number = any(map(str.isdigit, image.stem))
        series[image.folder, re.sub(r".*\d", "", image.stem) if has_number else "", image.suffix].append(image)
    are_masks = {key: all(map(looks_like_mask, series[key][:3])) for key in islice(series, _FILES_PROBED)}
    photos = {_shared_part(file) for key in are_masks if not are_masks[key] for file in series[key]}
    masks = (series[key] for key in are_masks if are_masks[key])
    return next((found[0] for found in masks if photos.issuperset(map(_shared_part, found[:10]))), None)


def _find_marked(images: list[File], words: str, in_folders: bool) -> File | None:
    """Find a picture whose name ends in one of the words, if most such have the number or the name of a photo."""
    ending = re.compile(rf"[_. -](?!l$)({words})$", re.IGNORECASE)
    folder = re.compile(rf"(^|/)({words})([_ -]?\d+)?(/|$)", re.IGNORECASE)
    marked = {file for file in images if ending.search(file.stem) or (in_folders and folder.search(file.folder))}

    def shared(file: File) -> tuple[str, ...]:
        return ("" if in_folders else file.folder), *(re.findall(r"\d+", file.stem) or [ending.sub("", file.stem)])

    photos = {shared(file) for file in images if file not in marked} if marked else set()
    paired = [file for file in images if file in marked and shared(file) in photos]
    return paired[0] if paired and 4 * len(paired) >= len(marked) else None


def _find_png_beside_jpeg(images: list[File]) -> File | None:
    """Find a PNG with the name of a JPEG beside it, if nearly all images come in such pairs."""
    jpegs = {(file.folder, file.stem) for file in images if file.suffix in (".jpg", ".jpeg")}
    paired = [file for file in images if file.suffix == ".png" and (file.folder, file.stem) in jpegs]
    return paired[0] if len(paired) > max(0.4 * len(images), 1) else None


def _shared_part(file: File) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", file.stem)) or (file.stem,)


def account_for_rest(files: FileTree, contents: Contents, rest: list[File], is_narrowed: bool) -> Contents:
    """Tell of the files that are left over, and add the images without annotations if the user keeps those.

    `is_narrowed` means that the user has chosen a part of the folder. Only the images beside that part then count.
    """
    report = files.report
    splits_in = defaultdict(set)
    for split, records in contents.splits.items():
        for image in (record.origin for record in records if isinstance(record.origin, File)):
            splits_in[image.location.rpartition("/")[0]].add(split)
    images = {image.location: image for image in image_files(rest)}
    splits = {split: list(records) for split, records in contents.splits.items()}
    # A record that could not be read may be that of any image.
    keeps = files.options.keep_unannotated and not report.has_errors
    for number, file in enumerate(rest):
        beside = splits_in.get(file.location.rpartition("/")[0], set())
        if file.location not in images:
            if not is_narrowed:
                remedy = "If it has annotations that you want, name their format. If it is no data, move it away."
                message = f"{file} is left out, since this format does not read it. {remedy}"
                report.warning("left_out", file, message, "")
        elif beside and keeps:
            load = partial(_background_row, files, contents, images[file.location], _FIRST_ADDED_ID + number)
            splits.setdefault(min(beside) if len(beside) == 1 else "train", []).append(Record(file.size, load, file))
        elif beside:
            remedy = "mend the faulty records" if files.options.keep_unannotated else "set keep_unannotated=True"
            message = f"{file} has no annotation, so a build leaves it out. If it shows nothing, {remedy}."
            report.warning("no_annotation", file, message, "image")
        elif not is_narrowed:
            message = f"{file} lies in a folder without annotated images, so a build leaves it out."
            report.warning("left_out", file, message, f"image of {split_of(file.folder)}")
    return replace(contents, splits=splits)


def _background_row(files: FileTree, contents: Contents, image: File, image_id: int, report: Reporter) -> Row:
    """Read an image as one without objects or labels, whose pixels are all of class 0."""
    if contents.metainfo.rasters or "frames" in contents.features:
        raise DataError(f"{image} has no annotation, nor the further images of the others. Leave keep_unannotated out.")
    row = image_row(image, image.path, files.options, report)
    for name, feature in contents.features.items():
        if name in ("semantic", "instance"):
            row[name] = encode_png(np.zeros((row["height"], row["width"]), np.uint8))
        elif name == "image_id":
            row[name] = image_id if feature.dtype == "int64" else str(image_id)
        elif isinstance(feature, dict):
            row[name] = {field: [] for field in feature}
        else:
            row.setdefault(name, [] if hasattr(feature, "feature") else None)
    return row
