"""The entries of a file's `images`, each with its annotations: what all of COCO's tasks share."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hfvision.formats.coco.document import Id, Image, UnreadableAnnotation, plain_id
from hfvision.formats.coco.layout import SplitFile
from hfvision.formats.files.file import File
from hfvision.formats.records.extra_fields import ExtraFields
from hfvision.formats.records.findings import Place, is_checking, note, reject, remark
from hfvision.formats.records.images import ExifOrientation, image_row
from hfvision.shards.schema import Row


class Entry(NamedTuple):
    """`numbers` are the positions of the image's annotations. Their own ids are not relied on: they often repeat."""

    split: SplitFile
    image: Image
    file: File
    key: str
    numbers: list[int]
    position: int

    def object_place(self, number: int) -> Place:
        return self.split.place(self.numbers[number])

    def row(self, exif_orientation: ExifOrientation, id_type: str, extra_fields: ExtraFields) -> Row:
        image = self.image
        declared = (image.height, image.width) if image.height and image.width else None
        row = image_row(self.file, self.key, exif_orientation, declared, f"{self.split.file} (image id {image.id!r})")
        extras = self.split.document.image_extras
        return (
            row | {"image_id": stored_id(image.id, id_type)} | extra_fields.of(extras[self.position] if extras else {})
        )


def id_type(ids: Iterable[int | float | str]) -> str:
    return "int64" if all(isinstance(plain_id(value), int) for value in ids) else "string"


def stored_id(value: int | float | str, id_type: str) -> Id:
    return str(value) if id_type == "string" else plain_id(value)


def entries(split: SplitFile, files: list[File | None]) -> Iterator[Entry]:
    images, groups, spoilt = split.document.images, dict[Id, list[int]](), set[Id]()
    ids = [plain_id(image.id) for image in images]
    for number, image_id in enumerate(ids):
        if image_id in groups:
            place, name = split.image_place(number), images[number].file_name
            problem = f"{place}, {name!r}, repeats the id of another image, so annotations cannot be told apart"
            reject("repeated_id", place, f"{problem}. Give each image its own id.")
            spoilt.add(image_id)
        groups[image_id] = []
    for number, annotation in enumerate(split.annotations):
        if type(annotation) is UnreadableAnnotation:
            spoilt.add(plain_id(annotation.image_id))
        elif (group := groups.get(plain_id(annotation.image_id))) is not None:
            group.append(number)
        else:
            problem = f"{split.place(number)} has image_id {annotation.image_id!r}, which is not in images"
            reject("missing_image", split.place(number), f"{problem}. Add that image, or take the annotation out.")
    if is_checking():
        _note_repeated_ids(split)
    uses = Counter(image.file_name for image in images)
    _remark_on_repeated_files(split)
    for position, (image, image_id, file) in enumerate(zip(images, ids, files, strict=True)):
        if file is not None and image_id not in spoilt:
            key = image.file_name if uses[image.file_name] == 1 else f"{image.file_name}#{image.id}"
            yield Entry(split, image, file, key, groups[image_id], position)


def _note_repeated_ids(split: SplitFile) -> None:
    firsts: dict[Id, int] = {}
    for number, annotation in enumerate(split.annotations):
        if annotation.id is not None and (first := firsts.setdefault(plain_id(annotation.id), number)) != number:
            problem = f"{split.place(number)} repeats the id of annotations[{first}]"
            note("repeated_id", split.place(number), f"{problem}. Both are read, but pycocotools would lose one.")


def _remark_on_repeated_files(split: SplitFile) -> None:
    names: dict[str, int] = {}
    for number, image in enumerate(split.document.images):
        if image.file_name and (first := names.setdefault(image.file_name, number)) != number:
            place = split.image_place(number)
            remark("repeated_id", place, f"{place} names the same file as images[{first}]. Merge the two.")
