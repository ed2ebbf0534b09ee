"""The classes of a dataset, as an option or a file lists them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Annotated

import msgspec

from hfvision.errors import DataError, choices
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree
from hfvision.formats.common.parsers import read_lines
from hfvision.formats.common.report import Reporter

ColorLevel = Annotated[int, msgspec.Meta(ge=0, le=255)]
Palette = list[tuple[ColorLevel, ColorLevel, ColorLevel]] | None
ClassesOption = list[str] | str | None
"""The names in the order of their labels, or the path of a file with one a line."""


def parse_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def plain_name(name: object) -> str:
    """Normalise a class name, since macOS spells accents differently and pasted names bring no-break spaces."""
    return unicodedata.normalize("NFC", str(name)).replace("\N{NO-BREAK SPACE}", " ").strip()


def warn_of_lookalikes(classes: Iterable[str], where: object, report: Reporter) -> None:
    """Warn of names that differ only in case, spacing or a full stop: they are often one class, typed twice."""
    seen: dict[str, str] = {}
    for name in classes:
        key = re.sub(r"[\s_-]|\.$", "", unicodedata.normalize("NFKC", name).casefold())
        if len(key) > 2 and seen.setdefault(key, name) != name:
            message = f"{where} has the classes {seen[key]!r} and {name!r}. If they are one, spell it one way."
            report.warning("similar_classes", where, message)


def distinct_names(names: Iterable[object], place: object, report: Reporter) -> tuple[str, ...]:
    """Return a file's class names in order, with a new name for each that is empty or repeated."""
    plain = [plain_name(name) for name in names]
    given = set(plain)
    distinct = dict[str, None]()
    for label, name in enumerate(plain):
        if not name or name in distinct:
            problem = f"the name {name!r} of an earlier one" if name else "no name"
            name = f"{name} ({label})" if name else f"class_{label}"
            while name in given or name in distinct:
                name += "_"
            message = f"{place}: class {label} has {problem}, so it is called {name!r}."
            report.warning("similar_classes", place, message, "")
        distinct[name] = None
    return tuple(distinct)


def _validate_names(names: Iterable[object]) -> tuple[str, ...]:
    plain = tuple(map(plain_name, names))
    for name, count in Counter(plain).items():
        if not name:
            raise DataError(f"classes has a class with no name, at position {plain.index(name)} from 0. Name it.")
        if count > 1:
            raise DataError(f"classes has the class {name!r} {count} times. Give each class a name of its own.")
    return plain


def read_class_names(file: File, report: Reporter) -> tuple[str, ...]:
    """Read one class name from each line, without labelme's `__ignore__` entry, which is no class."""
    lines = [line for line in read_lines(file, comment=re.compile("# ")) if line.text != "__ignore__"]
    for line in (line for line in lines if line.text.startswith("#")):
        raise DataError(
            f"{line}: {line.text[:40]!r} may be a class or a comment, and later labels depend on which. "
            "Start a comment with '# ', or give `classes` as a list."
        )
    return distinct_names((line.text for line in lines), file, report)


def given_classes(files: FileTree, classes: ClassesOption, *usual_files: str) -> tuple[str, ...]:
    """Return the classes from the option, or else from a file with one of the usual names, or else none."""
    if isinstance(classes, str):
        try:
            file = files.file_option("classes", classes)
        except DataError as error:
            raise DataError(f"{error} For the names themselves, give a list: --classes cat --classes dog.") from None
        return read_class_names(file, files.report)
    if classes is not None:
        return _validate_names(classes)
    lists = {read_class_names(file, files.report): file for file in files.named(*usual_files)}
    if len(lists) > 1:
        raise DataError(f"{' and '.join(map(str, lists.values()))} list other classes. Name one with `classes`.")
    return next(iter(lists), ())


def are_numbers(names: Iterable[str]) -> bool:
    """Tell whether all the names are whole numbers, and short enough for `int`."""
    return all(name.isdecimal() and len(name) < 100 for name in names)


def names_of_numbers(files: FileTree, used: Collection[str]) -> tuple[str, ...]:
    """Return the classes in a classes.txt, if the annotations give only numbers and show where those begin."""
    if not used or not are_numbers(used):
        return ()
    classes = given_classes(files, None, "classes.txt")
    numbers = set(map(int, used))
    return classes if 0 in numbers or class_numbers(classes, numbers) != list(range(len(classes))) else ()


def class_numbers(classes: Sequence[str], used: Collection[int]) -> list[int]:
    """Return the number by which the annotations call each class.

    It is the one that its name begins with, as in "1 cat". Else they count from 0, unless just those from 1 are used.
    """
    stated = [int(found[1]) for name in classes if (found := re.match(r"(\d{1,9})[.:,]?\s+\S", name))]
    if len(set(stated)) == len(classes) and set(stated).issuperset(used):
        return stated
    from_one = list(range(1, len(classes) + 1))
    return from_one if sorted(used) == from_one else list(range(len(classes)))


def by_number(name: str) -> tuple[int, str]:
    """Give a key that sorts numbers by their value, and before all other names."""
    return (len(name) if name.isdecimal() else 2**31), name


def label_finder(classes: tuple[str, ...]) -> Callable[[str | int, object], int]:
    """Return a function from a class's name or number, and its place for messages, to its label."""
    labels: dict[str | int, int] = {key: label for label, name in enumerate(classes) for key in (name, label)}

    def label_of(name: str | int, place: object) -> int:
        if name == "":
            raise DataError(f"{place} has an empty label. Give it a class, or take it out.")
        if (label := labels.get(name if isinstance(name, int) else plain_name(name))) is None:
            known = f"There are {len(classes)}, from 0." if isinstance(name, int) else choices(name, classes[:100])
            raise DataError(f"{place}: {name!r} is not among the classes. Correct it, or give `classes`. {known}")
        return label

    return label_of
