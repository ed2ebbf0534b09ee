"""Oxford-IIIT Pet. Rows hold all that is known of an image; `target_type` chooses what its items are for."""

from functools import partial
from typing import Literal

from datasets import ClassLabel, Image, Value

from hfvision.data.metainfo import TRIMAP, with_classes
from hfvision.errors import DataError
from hfvision.formats.common.annotations import shapes_object
from hfvision.formats.common.class_names import parse_names
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.downloads import Download
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, by_paths
from hfvision.formats.common.images import RowImage, Sample, encode_png, image_contents, image_files
from hfvision.formats.common.mask_files import read_mask
from hfvision.formats.common.masks import MaskRules, mask_values
from hfvision.formats.common.objects import object_column
from hfvision.formats.common.pairs import fold_name, path_parts
from hfvision.formats.common.parsers import Line, read_lines, whole_number
from hfvision.formats.common.records import Contents
from hfvision.formats.voc import FIELDS, read_annotation
from hfvision.shards.schema import Row, object_features

PetTarget = Literal["category", "binary-category", "segmentation", "detection"]

_SPECIES = ("Cat", "Dog")
_TRIMAP = MaskRules(TRIMAP.classes, TRIMAP.palette, reduce_zero_label=True)
_LISTS = {"train": "trainval.txt", "test": "test.txt"}
_BREEDS = parse_names(
    """
    Abyssinian, American Bulldog, American Pit Bull Terrier, Basset Hound, Beagle, Bengal, Birman, Bombay, Boxer,
    British Shorthair, Chihuahua, Egyptian Mau, English Cocker Spaniel, English Setter, German Shorthaired,
    Great Pyrenees, Havanese, Japanese Chin, Keeshond, Leonberger, Maine Coon, Miniature Pinscher, Newfoundland,
    Persian, Pomeranian, Pug, Ragdoll, Russian Blue, Saint Bernard, Samoyed, Scottish Terrier, Shiba Inu, Siamese,
    Sphynx, Staffordshire Bull Terrier, Wheaten Terrier, Yorkshire Terrier
    """
)
_SITE = "https://www.robots.ox.ac.uk/~vgg/data/pets/data"
_DOWNLOADS = [
    Download(f"{_SITE}/images.tar.gz", "5c4f3ee8e5d25df40f4fd59a7f44e54c", ("train", "test")),
    Download(f"{_SITE}/annotations.tar.gz", "95a8c909bbe2e81eed6a22bccdf3f68f", ("train", "test")),
]


def read(files: FileTree, *, target_type: PetTarget = "category") -> Contents:
    found = {
        "image": {fold_name(file.stem): file for file in image_files(files) if file.folder_name == "images"},
        "trimap": {fold_name(file.stem): file for file in image_files(files) if file.folder_name == "trimaps"},
        "head": {fold_name(file.stem): file for file in files if file.suffix == ".xml"},
    }
    lists = {split: file for split, name in _LISTS.items() if (file := files.one(name, "the list"))}
    if not lists:
        raise DataError(f"{files.root} holds no annotations/trainval.txt. Put annotations.tar.gz there.")
    splits = {}
    for split, file in lists.items():
        lines = read_lines(file)
        if target_type == "detection":  # an image without a head box does show a head
            lines = [line for line in lines if _stem(line) in found["head"]]
        if lines or target_type != "detection":
            splits[split] = files.report.read_each(lines, lambda line: _make_sample(line, found, target_type))
    by_species = target_type == "binary-category"
    metainfo = {
        "category": with_classes("classification", _BREEDS),
        "binary-category": with_classes("classification", _SPECIES),
        "segmentation": TRIMAP,
        "detection": with_classes("detection", _BREEDS),
    }[target_type]
    columns = {
        "image_id": Value("int64"),
        "label": ClassLabel(names=list(_SPECIES if by_species else _BREEDS)),
        "species": ClassLabel(names=list(_SPECIES)),
        "trimap": Image(),
        "objects": object_features(metainfo.classes, fields=FIELDS),
    }
    if by_species:
        columns["breed"] = ClassLabel(names=list(_BREEDS))
    if target_type == "segmentation":
        columns["semantic"] = Image()
    return image_contents(files, metainfo, splits, columns)


def _stem(line: Line) -> str:
    return "".join(path_parts(line.text.split()[0].strip('"'))[-1:]).removesuffix(".jpg")


def _make_sample(line: Line, found: dict[str, dict[str, File]], target_type: PetTarget) -> Sample:
    stem = _stem(line)
    name, *cells = line.text.split()
    numbers = [whole_number(cell, line) - 1 for cell in cells]
    if len(numbers) != 3 or numbers[0] not in range(len(_BREEDS)) or numbers[1] not in range(len(_SPECIES)):
        raise DataError(
            f"{line} must be a name, a class from 1 to {len(_BREEDS)}, a species of 1 or 2, and a breed. Correct it."
        )
    for kind in ("image", "trimap"):
        if stem not in found[kind]:
            message = f"{line} names {name!r}, which is not in the folder {kind}s. Add it, or take the line out."
            raise DataError(message).about("missing_image")
    breed, species, _ = numbers
    labels = {"label": species, "breed": breed} if target_type == "binary-category" else {"label": breed}
    image = found["image"][stem]
    trimap = found["trimap"][stem]
    columns = partial(_read_columns, labels | {"species": species}, trimap, found["head"].get(stem), target_type)
    return Sample(image, columns, mask=trimap, extra_bytes=trimap.size, annotation=found["head"].get(stem))


def _read_columns(labels: Row, trimap: File, head: File | None, target_type: PetTarget, image: RowImage) -> Row:
    size = image.size
    row = labels | {"trimap": encode_png(mask_values(read_mask(trimap, image), trimap))}
    semantic = _TRIMAP.labels(trimap, image)  # always, since it checks the values
    if target_type == "segmentation":
        row["semantic"] = encode_png(semantic)
    category = 0 if target_type == "segmentation" else labels["label"]
    declared, _, heads = read_annotation(head, 1, image.report) if head else (None, "", [])
    if declared and declared != size:
        message = f"{image.file} is {size[1]}x{size[0]}, but {head} says {declared[1]}x{declared[0]}."
        message += " Its head box may not fit. Use the image that was annotated."
        image.report.warning("size_mismatch", image.file, message, "")
    objects = [shapes_object([box], image, category, {}, {}) | dict(box.fields) for box in heads]
    return row | object_column(objects, FIELDS)


DATASETS = {
    "oxford_pet": Declaration(
        read,
        "label, semantic, boxes",
        _DOWNLOADS,
        config_option="target_type",
        official_names="oxford-iiit-pet",
        passes_over=r"(^|/)(images|annotations)/",  # both have files that no list names
        sniff=by_paths("/trimaps/", r"/(trainval|test)\.txt$"),
    )
}
