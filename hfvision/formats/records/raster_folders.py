"""Further rasters, such as depth or a second date, from folders that lie beside that of the images."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from hfvision.codecs.opening import encoded_file
from hfvision.codecs.tiff import encode_tiff
from hfvision.errors import DataError, Tally, choices
from hfvision.formats.files.file import File
from hfvision.formats.matching.image_finder import folded
from hfvision.formats.records.findings import counting
from hfvision.formats.records.images import Sample, image_files, stored_file
from hfvision.formats.records.in_place import image_options
from hfvision.items.further_rasters import Layout, file_raster, likely_role, storable_values
from hfvision.items.metainfo import RasterRole
from hfvision.shards.schema import Row
from hfvision.targets.base import KNOWN_COLUMNS, TILE_COLUMNS
from hfvision.window import Size

Rasters = str | list[str] | dict[str, str] | None
"""The names of the folders, or the folder for each raster's name."""


class RasterFolders:
    """A raster has the path of its image, with one folder's name replaced. Its suffix may be another."""

    def __init__(self, files: Iterable[File], given: Rasters, kinds: Mapping[str, RasterRole]) -> None:
        listed = [given] if isinstance(given, str) else given or []
        self._folders = dict(listed) if isinstance(listed, dict) else {folder.lower(): folder for folder in listed}
        self._kinds, self._tried = dict(kinds), list[tuple[File, dict[str, File]]]()
        for name in kinds.keys() - self._folders.keys():
            raise DataError(f"raster_kinds names {name!r}, which is not among rasters. {choices(name, self._folders)}")
        files = list(files)
        self._files, self._locations = defaultdict[tuple[str, str], list[File]](list), set[str]()
        for name, folder in self._folders.items():
            if not re.fullmatch("[a-z0-9_]+", name) or name in (*KNOWN_COLUMNS, *TILE_COLUMNS):
                raise DataError(
                    f"A raster cannot be named {name!r}. Name it with small letters, "
                    f"digits and _: {{'after': {folder!r}}}."
                )
            inside = [file for file in files if folder in file.folder.split("/")]
            if not (own := image_files(inside) + [file for file in inside if file.suffix == ".npy"]):
                raise DataError(f"rasters names {folder!r}, but no folder of that name has images or .npy files.")
            for file in own:
                self._files[file.location.rpartition("/")[0], folded(file.stem)].append(file)
                self._locations.add(file.location)

    def __bool__(self) -> bool:
        return bool(self._folders)

    def holds(self, file: File) -> bool:
        return file.location in self._locations

    def added_to(self, sample: Sample, stem: str) -> Sample:
        """`stem` is the part of its image's name that it shares with its mask."""
        files = {name: self._find(sample.image, stem, folder) for name, folder in self._folders.items()}
        self._tried.append((sample.image, files))
        nbytes = sample.extra_bytes + sum(file.size for file in files.values())
        return sample._replace(columns=partial(self._columns, sample.columns, files, sample.image), extra_bytes=nbytes)

    def roles(self) -> tuple[tuple[str, RasterRole], ...]:
        """Once the samples are made. The first file that can be read tells each that was not given."""
        for image, files in self._tried:
            for name in files.keys() - self._kinds.keys():
                with suppress(DataError), counting(Tally()):  # its row will tell
                    own, is_rgb = _layout(files[name]), image_options().pixels == "rgb"
                    is_photo = is_rgb and own[0] in (3, 4) and own[1] == np.uint8
                    self._kinds[name] = "image" if is_photo else likely_role(name, own, _layout(image))
        return tuple((name, self._kinds.get(name, "continuous")) for name in sorted(self._folders))

    def _find(self, image: File, stem: str, folder: str) -> File:
        *parts, _ = image.location.split("/")
        for number in reversed(range(len(parts))):
            place = "/".join([*parts[:number], folder, *parts[number + 1 :]])
            for own in (stem, image.stem, f"{stem}_{folder}"):
                if len(found := self._files.get((place, folded(own)), [])) > 1:
                    raise DataError(f"Both {found[0]} and {found[1]} could belong to {image}. Keep one.")
                if found:
                    return found[0]
        raise DataError(
            f"{image} has no file of its name in a folder {folder!r} beside its own. Add it, or take the image out."
        )

    def _columns(self, others: Callable[[Size], Row], files: dict[str, File], image: File, size: Size) -> Row:
        row = others(size)
        for name, file in files.items():
            row[name], own = _stored(file, self._kinds.get(name) != "image" or image_options().pixels == "native")
            if own != size:
                message = f"{file} is {own[1]}x{own[0]}, but its image {image} is {size[1]}x{size[0]}. Resize it."
                raise DataError(message).about("size_mismatch", file)
        return row


def _stored(file: File, is_native: bool) -> tuple[bytes, Size]:
    if file.suffix != ".npy":
        data, header = stored_file(file, is_native)
        return data, header.upright_size
    try:
        values = np.atleast_3d(storable_values(np.load(io.BytesIO(file.read())), file.name))
    except (ValueError, EOFError, OSError) as error:
        raise DataError(f"{file} cannot be read: {error} Save it again, or take its image out.") from None
    return encode_tiff(values, None, None), (values.shape[0], values.shape[1])


def _layout(file: File) -> Layout:
    raster = file_raster(encoded_file(_stored(file, True)[0], str(file), is_native=True), "image", "native")
    return raster.channels, raster.dtype
