"""The entries of a file's `images`, each with its annotations: what all of COCO's tasks share."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hfvision.builders.coco.document import Id, Image, plain_id
from hfvision.builders.coco.layout import SplitFile
from hfvision.builders.files import File
from hfvision.builders.images import ExifOrientation, image_row
from hfvision.errors import DataError
from hfvision.shards.schema import Row


class Entry(NamedTuple):
    """`numbers` are the positions of the image's annotations. Their own ids are not relied on: they often repeat."""

    split: SplitFile
    image: Image
    file: File
    key: str
    numbers: list[int]

    def row(self, exif_orientation: ExifOrientation, id_type: str) -> Row:
        image = self.image
        declared = (image.height, image.width) if image.height and image.width else None
        row = image_row(self.file, self.key, exif_orientation, declared, f"{self.split.file} (image id {image.id!r})")
        return row | {"image_id": stored_id(image.id, id_type)}


def id_type(ids: Iterable[int | float | str]) -> str:
    return "int64" if all(isinstance(plain_id(value), int) for value in ids) else "string"


def stored_id(value: int | float | str, id_type: str) -> Id:
    return str(value) if id_type == "string" else plain_id(value)


def entries(split: SplitFile, files: list[File]) -> Iterator[Entry]:
    images, groups = split.document.images, dict[Id, list[int]]()
    for number, image in enumerate(images):
        if (image_id := plain_id(image.id)) in groups:
            raise DataError(
                f"{split.file}: images[{number}] ({image.file_name!r}) repeats the id {image.id!r}, so "
                "annotations cannot be told apart. Give each image its own id."
            )
        groups[image_id] = []
    for number, annotation in enumerate(split.annotations):
        if (group := groups.get(plain_id(annotation.image_id))) is None:
            raise DataError(
                f"{split.place(number)} has image_id {annotation.image_id!r}, which is not in images. "
                "Add that image, or take the annotation out."
            )
        group.append(number)
    uses = Counter(image.file_name for image in images)
    for image, file, numbers in zip(images, files, groups.values(), strict=True):
        key = image.file_name if uses[image.file_name] == 1 else f"{image.file_name}#{image.id}"
        yield Entry(split, image, file, key, numbers)
