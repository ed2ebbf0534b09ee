"""Pairs images with their masks, depth maps and other rasters, by the names of their folders or files."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from hfvision.codecs.decode import encoded_file
from hfvision.data.extras import BandLayout, file_raster, likely_role
from hfvision.data.metainfo import RasterRole
from hfvision.errors import DataError, choices
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, ImageOptions
from hfvision.formats.common.images import RowImage, Sample, image_files, stored_file
from hfvision.formats.common.mask_files import check_same_ground, size_mismatch
from hfvision.formats.common.pairs import FilePairs, Stems, find_pairs, fold_name, plain_stems
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import (
    DEPTH_WORDS,
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    MASK_FOLDERS,
    PHOTO_FOLDERS,
    PathOption,
    lies_in,
    words_of,
)
from hfvision.shards.schema import Row
from hfvision.targets.base import KNOWN_COLUMNS, TILE_COLUMNS

MASK_WORDS = r"masks?|labels?|gts?|ground[ _-]?truths?|segs?|segmentations?|anno|annotations?|l|lab|manual1?"
_IMAGE_WORDS = r"images?|imgs?|inputs?|rgb|colou?rs?|photos?|sat|raw|orig|original|training|test"
_DRAWINGS = re.compile(r"(^|[\W_])(viz|vis|visuali[sz]ation|overlay|preview)([\W_]|$)", re.IGNORECASE)


def find_rasters(
    files: FileTree,
    words: str,
    folders: dict[str, PathOption],
    image_suffix: str | None = None,
    raster_suffix: str | None = None,
    others: Collection[str] = (),
) -> FilePairs:
    """Pair each image with the raster that `words` mark, leaving out the locations in `others`. Raise if none has one.

    `folders` are as for `find_pairs`. A suffix is what follows the shared part of the names.
    """
    image_dir, raster_dir = folders.values()
    raster_suffix = raster_suffix or (".png" if image_dir is not None and image_dir == raster_dir else None)

    def pick_images(found: list[File], is_named: bool, without_words: bool) -> Stems:
        images = _pictures(found, others)
        if not is_named:
            usual = [file for file in images if lies_in(IMAGE_FOLDERS, file)]
            photos = _in_folders(PHOTO_FOLDERS, images)
            if words == MASK_WORDS:  # there they only win over other pictures of their names
                stems = {file.stem for file in photos}
                photos += [file for file in images if file.stem not in stems]
            images = usual or photos or images
        return _without(_IMAGE_WORDS, images) if without_words else _stems_before(images, image_suffix)

    def pick_rasters(found: list[File], is_named: bool, without_words: bool) -> Stems:
        rasters = _pictures(found, others)
        if image_suffix and len(image_suffix) > len(raster_suffix or ""):
            rasters = [file for file in rasters if not file.name.lower().endswith(image_suffix.lower())] or rasters
        if not is_named:
            rasters = _marked_files(words, rasters, by_name=not raster_suffix) or (rasters if raster_suffix else [])
        return _without(words, rasters) if without_words else _stems_before(rasters, raster_suffix)

    for without_words in (False,) if image_suffix or raster_suffix else (False, True):
        pickers = (partial(pick, without_words=without_words) for pick in (pick_images, pick_rasters))
        pairs = find_pairs(files, folders, *pickers)
        if any(pair.annotation for pair in pairs):
            return pairs
    remedy = f"{'Check' if raster_dir else 'Name the two folders with'} {' and '.join(folders)}"
    for_classes = "If its folders are classes, name image_folder."
    if words != MASK_WORDS:
        raise DataError(f"No image in {files.root} has a depth map of its name. {remedy}. {for_classes}")
    suffixes = "what follows the shared part of the names with img_suffix and seg_map_suffix"
    raise DataError(f"No image in {files.root} has a mask of its name. {remedy}, and {suffixes}. {for_classes}")


def has_rasters(files: FileTree, words: str) -> bool:
    """Tell whether most of the files that `words` mark have the name of another image."""
    pictures = _pictures(list(files), ())
    rasters = _marked_files(words, pictures, by_name=True)
    images = list(set(pictures) - set(rasters))
    if rasters and any(lies_in(IMAGE_FOLDERS, file) for file in images):
        return True
    if _in_folders(rf"(no|non|not|without|un)[ _-]?({words})(ed)?", images):  # two classes, as of faces
        return False
    names = {fold_name(name) for file, stem in _without(_IMAGE_WORDS, images).items() for name in (stem, file.stem)}
    paired = sum(bool({fold_name(stem), fold_name(f.stem)} & names) for f, stem in _without(words, rasters).items())
    return 2 * paired >= len(rasters) > 0


def _marked_files(words: str, files: list[File], by_name: bool) -> list[File]:
    """Return the files in the usual folders, or in any that has one of the words, or else with one in their name."""
    if words == MASK_WORDS and (usual := [file for file in files if lies_in(MASK_FOLDERS | LABEL_FOLDERS, file)]):
        return usual
    if words == DEPTH_WORDS and 0 < len(usual := _in_folders(DEPTH_WORDS, files)) < len(files):
        return usual
    in_name = re.compile(rf"(^| )(?!l\b)({words})( |$)")
    folders = {folder for folder in {file.folder for file in files} if in_name.search(" ".join(words_of(folder)))}
    if 0 < len(inside := [file for file in files if file.folder in folders]) < len(files):
        return inside
    return [file for file, stem in _without(words, files).items() if by_name and stem != file.stem]


def _in_folders(names: str, files: list[File]) -> list[File]:
    """Return the files below a folder whose whole name fits the pattern."""
    folder = re.compile(rf"(^|/)({names})(/|$)", re.IGNORECASE)
    return [file for file in files if folder.search(file.folder)]


def _pictures(files: list[File], others: Collection[str]) -> list[File]:
    """Return the images and arrays, without the drawings that tools make of them."""
    pictures = image_files(files, with_arrays=True)
    return [file for file in pictures if file.location not in others and not _DRAWINGS.search(file.path)]


def _without(words: str, files: list[File]) -> Stems:
    """Take one of the words off the end of each stem, or else off its start."""
    end = re.compile(rf"(^|[_. -])({words})$", re.IGNORECASE)
    start = re.compile(rf"^({words})([_. -]|(?=\d))", re.IGNORECASE)
    return {file: (end if end.search(file.stem) else start).sub("", file.stem) for file in files}


def _stems_before(files: list[File], suffix: str | None) -> Stems:
    if not suffix:
        return plain_stems(files)
    return {file: file.name[: -len(suffix)] for file in files if file.name.lower().endswith(suffix.lower())}


Rasters = str | list[str] | dict[str, str] | None
"""The names of the folders, or the folder for each raster's name."""


class RasterFolders:
    """The further rasters of images. Each has its image's path with one folder's name replaced, and any suffix."""

    def __init__(self, files: FileTree, given: Rasters, kinds: Mapping[str, RasterRole]) -> None:
        listed = [given] if isinstance(given, str) else given or []
        self._folders = dict(listed) if isinstance(listed, dict) else {folder.lower(): folder for folder in listed}
        self._kinds = dict(kinds)
        self._tried = list[tuple[File, dict[str, File]]]()
        for name in kinds.keys() - self._folders.keys():
            raise DataError(f"raster_kinds names {name!r}, which is not among rasters. {choices(name, self._folders)}")
        self._options = files.options
        self._files = defaultdict[tuple[str, str], list[File]](list)
        self.locations = set[str]()
        for name, folder in self._folders.items():
            if not re.fullmatch("[a-z0-9_]+", name) or name in (*KNOWN_COLUMNS, *TILE_COLUMNS):
                remedy = f"Name it with small letters, digits and _: {{'after': {folder!r}}}."
                raise DataError(f"A raster cannot be named {name!r}. {remedy}")
            inside = [file for file in files.with_outside() if folder in file.folder.split("/")]
            if not (rasters := image_files(inside, with_arrays=True)):
                raise DataError(f"rasters names {folder!r}, but no folder of that name has images or .npy files.")
            files.report.account_for(*rasters)
            for file in rasters:
                self._files[file.location.rpartition("/")[0], fold_name(file.stem)].append(file)
                self.locations.add(file.location)

    def __bool__(self) -> bool:
        return bool(self._folders)

    def added_to(self, sample: Sample, stem: str) -> Sample:
        """Return the sample with a column for each raster. `stem` is what its image's and mask's names share."""
        files = {name: self._find(sample.image, stem, folder) for name, folder in self._folders.items()}
        self._tried.append((sample.image, files))

        def columns(image: RowImage) -> Row:
            rasters = {name: raster_column(files[name], self._kinds.get(name), self._options, image) for name in files}
            return sample.columns(image) | rasters

        nbytes = sample.extra_bytes + sum(file.size for file in files.values())
        return sample._replace(columns=columns, extra_bytes=nbytes)

    def roles(self) -> tuple[tuple[str, RasterRole], ...]:
        """Return each raster's role, once the samples are made. Unless given, the first readable file tells it."""
        for image, files in self._tried:
            for name in files.keys() - self._kinds.keys():
                with suppress(DataError):  # its row will tell
                    bands = _layout(files[name], self._options)
                    is_photo = self._options.pixels != "native" and bands[0] in (3, 4) and bands[1] == np.uint8
                    self._kinds[name] = "image" if is_photo else likely_role(name, bands, _layout(image, self._options))
        return tuple((name, self._kinds.get(name, "continuous")) for name in sorted(self._folders))

    def _find(self, image: File, stem: str, folder: str) -> File:
        *parts, _ = image.location.split("/")
        for number in reversed(range(len(parts))):
            place = "/".join([*parts[:number], folder, *parts[number + 1 :]])
            for name in (stem, image.stem, f"{stem}_{folder}"):
                if len(found := self._files.get((place, fold_name(name)), [])) > 1:
                    raise DataError(f"Both {found[0]} and {found[1]} could belong to {image}. Keep one.")
                if found:
                    return found[0]
        raise DataError(
            f"{image} has no file of its name in a folder {folder!r} beside its own. Add it, or take the image out."
        )


def raster_column(file: File, role: RasterRole | None, options: ImageOptions, image: RowImage) -> bytes:
    """Return what a row stores for a further raster. Only a second image may be read as RGB."""
    data, header = stored_file(file, options if role == "image" else options._replace(pixels="native"), image.report)
    if header.upright_size != image.size:
        raise DataError(f"{size_mismatch(file, header.upright_size, image)}. Resize it.").about("size_mismatch", file)
    check_same_ground(file, image)
    return data


def _layout(file: File, options: ImageOptions) -> BandLayout:
    data, _ = stored_file(file, options._replace(pixels="native"), Reporter())  # its row will tell of its flaws
    raster = file_raster(encoded_file(data, str(file), is_native=True), "image", "native")
    return raster.channels, raster.dtype
