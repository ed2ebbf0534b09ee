"""The lists of classes that lie beside tables of boxes."""

import re

from hfvision.formats.files.file import File, only
from hfvision.formats.files.text import Table
from hfvision.formats.files.tree import FileTree
from hfvision.formats.records.class_names import distinct_names, plain_name
from hfvision.formats.records.findings import warn_or_note


def listed_classes(files: FileTree, titles: dict[str, str], used: set[str]) -> tuple[str, ...]:
    """Those of Open Images, or of RetinaNet's table of names and labels, if that has all which are used."""
    if titles:
        if unlisted := sorted(used - set(titles.values())):
            message = f"The list of classes in {files.root} lacks {len(unlisted)}, such as {unlisted[0]!r}."
            warn_or_note("bad_annotation", files.root, f"{message} They come last, named as the table has them.")
        return (*titles.values(), *unlisted)
    for file in (file for file in files if re.fullmatch(r"class(es|2id|_?map(ping)?)\.csv", file.name.lower())):
        labels = {plain_name(name): label for name, label in _first_two_cells(file) if label.isdecimal()}
        if used <= labels.keys():
            return tuple(sorted(labels, key=lambda name: int(labels[name])))
        message = f"{file} gives no label for the class {min(used - labels.keys())!r}, so its order is not followed."
        warn_or_note("left_out", file, f"{message} Add a row with that name and a number.")
    return ()


def open_images_titles(files: FileTree) -> dict[str, str]:
    """The name of each class, by its id such as /m/01g317. The list of the classes that have boxes comes first.

    FiftyOne saves that list as classes.csv, once for each split.
    """
    found = [file for file in files if "class-descriptions" in file.name.lower() and file.suffix == ".csv"]
    found = [file for file in found if "boxable" in file.name.lower()] or found or files.named("classes.csv")
    lists = {tuple(pair for pair in _first_two_cells(file) if pair[0].startswith("/")): file for file in found}
    lists.pop((), None)
    file = only(list(lists.values()), "the names of the classes", "Keep one.")
    pairs = next(iter(lists), ())
    return dict(zip((own for own, _ in pairs), distinct_names((name or own for own, name in pairs), file), strict=True))


def _first_two_cells(file: File) -> list[tuple[str, str]]:
    return [(cells[0], cells[1] if len(cells) > 1 else "") for _, cells in Table(file, ()).without_header()]
