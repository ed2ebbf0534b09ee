"""Images that are labelled by a table."""

import re
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from hfvision.errors import DataError, choices
from hfvision.formats.common.annotations import Annotation, all_annotations
from hfvision.formats.common.class_names import plain_name
from hfvision.formats.common.extra_fields import MISSING, Cell
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, excerpt
from hfvision.formats.common.parsers import SPREADSHEET_ERROR, Line
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.split_lists import PairFinder
from hfvision.formats.common.splits import HELD_OUT, PathOption, group_by_split, split_of, split_of_file, warn_if_merged
from hfvision.formats.common.tables import (
    ROLES,
    SPLIT_FLAG,
    Table,
    TableRow,
    cell_text,
    class_text,
    column_name,
    find_rival,
    find_roles,
    find_split_columns,
    name_cells,
    nested_value,
    stated_split,
)
from hfvision.formats.image_folder.class_folders import from_folders

_TABLE_NAMES = re.compile(
    r"(metadata|labels|_classes|(train|training|val|valid|validation|test)(_labels)?)\.csv|metadata\.(jsonl|parquet)",
    re.IGNORECASE,
)
_SHAPES = re.compile(r"\A(\{|\[\s*[\[({])|(\b\d[\d.]*[\s,;]+){3}\d")  # nested lists, or four numbers in a row
_NO_CLASS = re.compile(r"(\S+\s+){5}|\.(jpe?g|png|bmp|tiff?|npy)$|\A-?\d+\.\d*[1-9]\d*$", re.IGNORECASE)
_MOST_WORDS_OF_CLASS = 2
_FEWEST_TO_REPEAT = 50  # rows, among which a class would occur twice
_IF_A_CLASS = "If that is a class, list it in `classes`."
_AUTOML_ROW = re.compile(r"\A(?i:(train(ing)?|validat(e|ion)|test|unassigned),)?\w+://[^,\n]+,[^,\n]*$", re.MULTILINE)


class TableOptions(NamedTuple):
    """The options for tables. A list as `label_column` names columns of 0 and 1, one for each class."""

    file_column: str | None
    label_column: str | list[str] | None
    label_separator: str | None
    multilabel: bool
    classes: tuple[str, ...]


class Labelled(NamedTuple):
    """The images of each split with their tags. `listed` are the classes that tables list apart from their rows."""

    splits: dict[str, list[Annotation]]
    listed: Collection[str] = ()
    are_captions: bool = False


class _LabelTable:
    """A table of labels. `split` is the one that the user or its path gives it.

    With `is_last_resort` nothing else labels the images, so a column of captions counts, and so does the second
    of two columns by any name.
    """

    def __init__(
        self, files: FileTree, file: File, split: str | None, options: TableOptions, is_last_resort: bool
    ) -> None:
        self.file = file
        self.split = split
        self._options = options
        self._report = files.report
        self._flags = options.label_column if isinstance(options.label_column, list) else []
        label_column = options.label_column[0] if isinstance(options.label_column, list) else options.label_column
        chosen = {role: name for role, name in (("image", options.file_column), ("label", label_column)) if name}
        expected = (*ROLES["image"], "id", *ROLES["label"], *map(column_name, chosen.values()))
        self._table = Table(file, files.report, expected)
        self.is_typed = self._table.is_typed
        self._is_automl = bool(_AUTOML_ROW.match(excerpt(file)))
        self.header = ["split", "image", "label"][-len(self._table.header) :] if self._is_automl else self._table.header
        self._is_one_hot = file.name.lower() == "_classes.csv" and "filename" in self.header and not label_column
        if split in ("test", "unlabeled") and column_name(label_column or "") not in self.header:
            chosen.pop("label", None)
        roles = find_roles(self.header, chosen, file)
        self._names = roles.get("image") or ("id" if "id" in self.header else None)
        self._labels = "label" if self._is_one_hot else roles.get("label")
        self.are_captions = is_last_resort and not self._labels and "caption" in roles
        if self.are_captions:
            self._labels = roles["caption"]
        columns = list(filter(None, self.header))
        is_pair = len(columns) == 2
        self.has_splits = any(name == "split" or SPLIT_FLAG.fullmatch(name) for name in columns)
        self.has_splits |= is_pair and not self._labels and self._has_only_split_words()
        self._needs_no_labels = split in ("test", "unlabeled") or (self.has_splits and (is_pair or not is_last_resort))
        self._is_guessed = is_last_resort and is_pair and not self._labels and not self.has_splits
        if is_last_resort and is_pair:
            self._names = self._names or columns[0]
        if self._is_guessed:
            self._labels = next(name for name in columns[::-1] if name != self._names)

    def _has_only_split_words(self) -> bool:
        """Tell whether the last column has words such as train and test, and nothing else."""
        rows = ((line, list(row.values())) for line, row in self._table) if self.is_typed else self._table.ragged_rows()
        splits = {split_of(str(cells[-1]), alone=True) for _, cells in rows if cells}
        return len(splits) > 1 and None not in splits

    @property
    def has_labels(self) -> bool:
        return self._labels is not None

    @property
    def is_complete(self) -> bool:
        """Whether it has the columns that its split needs."""
        return self._names is not None and (self.has_labels or self._needs_no_labels)

    @cached_property
    def classes(self) -> dict[int, str]:
        """The classes that have a column of 0 and 1 in Roboflow's table, by its position."""
        titles = enumerate(self._table.titles if self._is_one_hot else ())
        return {column: plain_name(title) for column, title in titles if self.header[column] not in ("", "filename")}

    def _rows(self) -> list[tuple[Line, TableRow]]:
        self._table.check_not_empty()
        if self._is_one_hot:
            return self._report.read_each(self._table.ragged_rows(), self._from_one_hot, lambda row: row[0])
        if self._is_automl:
            return [(line, name_cells(self.header, cells)) for line, cells in self._table.without_header()]
        known = choices("", self.header)
        if not self._names:
            raise DataError(f"{self.file} has no column 'file_name'. Name one with file_column. {known}")
        if not self.is_complete:
            remedy = "Name one with label_column, or list there the columns that have a 0 or 1 for each class."
            raise DataError(f"{self.file} has no column 'label'. {remedy} {known}")
        for column in (self._names, self._labels or ""):
            self._table.has(column)  # raises if it is there twice
        return list(self._table)

    def _check_label_column(self, rows: list[tuple[Line, TableRow]], column: str) -> None:
        """Refuse a column that is empty or, unless the user has chosen it, one that holds no classes."""
        cells = [(line, row[column]) for line, row in rows if cell_text(row, column)]
        if not cells and not self._needs_no_labels:
            problem = f"nothing in its column {column!r}" if rows else "no rows"
            raise DataError(f"{self.file} has {problem}. Export it again with its labels, or move it away.")
        if self._options.label_column or self._options.label_separator:
            return
        counts = Counter(str(value) for _, value in cells)
        if self.are_captions:
            are_short = all(len(text.split()) <= _MOST_WORDS_OF_CLASS for text in counts)
            if are_short and 1 < len(counts) <= len(cells) / 2 and not column.startswith("caption"):
                raise DataError(
                    f"The column {column!r} of {self.file} has a few short texts that repeat. If they are classes, "
                    f"give label_column={column!r}. If they are captions, name the column caption."
                )
            return
        never_repeats = len(counts) == len(cells) >= _FEWEST_TO_REPEAT
        mostly_repeats = sum(count == 1 for count in counts.values()) < len(counts) / 2
        for line, value in cells:
            text = "" if isinstance(value, list) else str(value)
            if mostly_repeats and not isinstance(nested_value(value), list | dict):
                continue
            if _SHAPES.search(text):
                looks = "boxes or masks. For boxes, write a table that box_csv reads, with a row for each"
            elif self._is_guessed and (never_repeats or _NO_CLASS.search(text)):
                looks = "no class. If it is a caption, name the column caption"
            else:
                continue
            remedy = f"If these are classes, give label_column={column!r}, and label_separator for several in a cell."
            raise DataError(f"{line} has {str(value)[:60]!r} as its {column!r}, which looks like {looks}. {remedy}")

    def entries(self, finder: PairFinder, seen: dict[File, Line], is_alone: bool) -> list[Annotation]:
        """Return each row's labelled image. `seen` has the images that rows have named so far."""
        rows = self._rows()
        cells = [row for _, row in rows]
        labels = self._labels
        if labels:
            self._check_label_column(rows, labels)
        flags = {column_name(name): plain_name(name) for name in self._flags if labels}
        if lacking := flags.keys() - set(self.header):
            raise DataError(f"{self.file} has no column {min(lacking)!r}. {choices(min(lacking), self.header)}")
        others = [] if self._is_one_hot else [n for n in self.header if n not in (self._names, labels, "", *flags)]
        rivals = [name for name in ROLES["label"] if name in others and not self._options.label_column]
        if labels and (rival := find_rival(cells, labels, rivals)):
            message = f"The columns {labels!r} and {rival!r} of {self.file} give different classes."
            self._report.error("bad_annotation", self.file, f"{message} Choose one with label_column.", whole_file=True)
        splits = find_split_columns(cells, others, self.split, is_alone)
        # The Hub marks the rows of a test split so.
        is_hidden = not labels or all(cell_text(row, labels) == "-1" for row in cells)

        def read(line: Line, row: TableRow) -> Annotation:
            image = finder.find(cell_text(row, self._names), line, self.split).image
            if (first := seen.setdefault(image, line)) != line and not (self._options.multilabel or self.are_captions):
                raise DataError(
                    f"{line} names {image}, and so does {first}. Add the image that is meant, or keep one row. If each "
                    "row adds a label, set multilabel=True."
                )
            value = _flagged_classes(row, flags, line) if flags else None if is_hidden else row.get(labels or "")
            if isinstance(value, Cell) and value in MISSING - {"None", *self._options.classes}:
                message = f"{line} has the label {value}, so its image has none."
                self._report.warning("no_annotation", line, f"{message} {_IF_A_CLASS}", "label")
                value = None
            tags = _parse_labels(value, self._options.label_separator, line)
            split = stated_split(row, splits, line) or self.split or split_of(_folder(image, tags))
            extras = {name: row.get(name) for name in others if name not in splits}
            return Annotation(image, line, tags=tags, attributes=extras, split=split)

        return self._report.read_each(rows, lambda row: read(*row), lambda row: row[0])

    def _from_one_hot(self, row: tuple[Line, list[str]]) -> tuple[Line, TableRow]:
        line = row[0]
        cells = dict(enumerate(row[1]))
        name = cells.pop(self.header.index("filename"), "")
        flags = {label: Cell(cells.pop(column, "")).typed() for column, label in self.classes.items()}
        if any(cells.values()) or not set(flags.values()) <= {0, 1}:
            raise DataError(f"{line} must have a 0 or a 1 for each of the {len(flags)} classes. Correct it.")
        return line, {"filename": name, "label": [label for label, flag in flags.items() if flag]}


def from_tables(
    files: FileTree, images: list[File], ann_file: PathOption, options: TableOptions, has_class_folders: bool
) -> Labelled | None:
    """Label and split the images by the tables. Return None if no table does either."""
    report = files.report
    is_named = bool(ann_file or options.label_column)
    tables = _find_tables(files, ann_file, options, has_class_folders)
    has_labels = any(table.has_labels for table in tables)
    has_splits = any(table.has_splits and table.is_complete for table in tables)
    if not (is_named or has_labels or has_splits or (tables and not has_class_folders)):
        for table in tables:
            message = f"Left out {table.file}, since none of its columns is known as the label, so the folders count."
            report.warning("left_out", table.file, f"{message} To read it, name one with label_column.")
        return None
    tables = _without_side_tables(tables, report) if has_labels and not ann_file else tables
    finder = PairFinder.of_images(images)
    seen = dict[File, Line]()
    of_splits = [table for table in tables if has_labels and table.has_splits and not (table.has_labels or table.split)]
    tables = [table for table in tables if table not in of_splits]
    entries = [entry for table in tables for entry in table.entries(finder, seen, len(tables) == 1)]
    stated = {entry.image: entry.split for table in of_splits for entry in table.entries(finder, {}, is_alone=True)}
    entries = [entry._replace(split=stated.get(entry.image, entry.split)) for entry in entries]
    are_captions = any(table.are_captions for table in tables)
    entries = _merge_rows(entries) if options.multilabel or are_captions else entries
    if has_splits and not has_labels:
        tags = {entry.image: entry.tags for entry in all_annotations(from_folders(files, images, report))}
        if all(entry.split in HELD_OUT for entry in entries):  # the table lists only what is not for training
            rest = [image for image in tags if image not in seen and split_of(image.folder) not in HELD_OUT]
            entries += [Annotation(image, image, split="train") for image in rest]
            report.account_for(*rest)
        entries = [entry._replace(tags=tags.get(entry.image, ())) for entry in entries]
    elif not ann_file and not are_captions and all(table.is_typed for table in tables):
        entries = _name_by_folders(entries) + _beyond_tables(files, images, tables, seen)
    report.account_for(*seen)
    if not any(entry.split for entry in entries):
        warn_if_merged({_folder(entry.image, entry.tags) for entry in entries}, files.root, report)
    flags = map(plain_name, options.label_column) if isinstance(options.label_column, list) else ()
    listed = {*flags, *(name for table in tables for name in table.classes.values())}
    return Labelled(group_entries(entries, report), listed, are_captions)


def _find_tables(
    files: FileTree, ann_file: PathOption, options: TableOptions, has_class_folders: bool
) -> list[_LabelTable]:
    """Open the tables that the user names, or else those with a usual name, or else any that has labels."""
    is_named = bool(ann_file or options.label_column)
    usual = [file for file in files if _TABLE_NAMES.fullmatch(file.name)]
    if not usual and (is_named or options.file_column or not has_class_folders):
        usual = [file for file in files if file.suffix in (".csv", ".tsv") and "submission" not in file.stem.lower()]
    usual += [file for file in files if re.fullmatch(r"(\w+_)?splits?\.csv", file.name.lower()) and file not in usual]
    found = files.annotation_files(ann_file, usual, split_of_file)
    tables = [_LabelTable(files, file, found[file], options, is_named or not has_class_folders) for file in found]
    if not (is_named or options.file_column):  # a table of an unusual name must show that it has labels
        unfit = [table for table in tables if not (table.is_complete or _TABLE_NAMES.fullmatch(table.file.name))]
        files.report.accounted -= {table.file.location for table in unfit}
        tables = [table for table in tables if table not in unfit]
    if not tables and (options.file_column or options.label_column):
        option = "file_column" if options.file_column else "label_column"
        raise DataError(f"{option} is given, but {files.root} holds no CSV file. Name the table with ann_file.")
    return tables


def _merge_rows(entries: list[Annotation]) -> list[Annotation]:
    """Merge the rows of each image into one entry, with the other cells of the first."""
    merged: dict[tuple[str | None, File], Annotation] = {}
    for entry in entries:
        first = merged.setdefault((entry.split, entry.image), entry)
        if first is not entry:
            merged[entry.split, entry.image] = first._replace(tags=(*first.tags, *entry.tags))
    return list(merged.values())


def group_entries(entries: list[Annotation], report: Reporter) -> dict[str, list[Annotation]]:
    remedy = "Name a file for each split with ann_file."
    return group_by_split(((entry.split, entry) for entry in entries), attrgetter("image"), remedy, report)


def _without_side_tables(tables: list[_LabelTable], report: Reporter) -> list[_LabelTable]:
    """Drop the tables that hold only captions beside others with classes, and the Hub's that repeat a CSV file."""
    with_classes = [table for table in tables if table.has_labels and not table.are_captions]
    has_csv = any(not table.is_typed for table in with_classes)
    kept = []
    for table in tables:
        is_needless = has_csv or not (table.has_labels or table.split in ("test", "unlabeled"))
        if (table.is_typed and is_needless) or (with_classes and table.are_captions):
            report.warning("left_out", table.file, f"Left out {table.file}, since another table has the labels.")
        else:
            kept.append(table)
    return kept


def _name_by_folders(entries: list[Annotation]) -> list[Annotation]:
    """Replace labels that are numbers by the names of their folders, if each number has a folder of its own.

    Each split is judged alone, since one that lacks a class may number the others anew.
    """
    found = {(entry.split, tag, entry.image.folder.rpartition("/")[2]) for entry in entries for tag in entry.tags}
    names = {
        (split, label): plain_name(folder)
        for split, label, folder in found
        if label.isdecimal() and folder and not split_of(folder, True)
    }
    named = {(split, name) for (split, _), name in names.items()}
    has_several = len(named) > len({split for split, _ in named})
    if not (has_several and len(found) == len(names) == len(named)) or any(len(entry.tags) > 1 for entry in entries):
        return entries
    return [entry._replace(tags=[names[entry.split, tag] for tag in entry.tags]) for entry in entries]


def _beyond_tables(
    files: FileTree, images: list[File], tables: list[_LabelTable], seen: Collection[File]
) -> list[Annotation]:
    """Return the images of the splits that have no table, labelled by their folders."""
    covered = tuple(f"{table.file.folder}/".lstrip("/") for table in tables)
    rest = {image for image in images if image not in seen and not image.path.startswith(covered)}
    rest = {image for image in rest if split_of(image.folder)}
    by_folders = from_folders(files, images, files.report) if rest else {}
    return [entry._replace(split=split) for split in by_folders for entry in by_folders[split] if entry.image in rest]


def _flagged_classes(row: TableRow, flags: dict[str, str], line: Line) -> list[str]:
    given = {name: row.get(column) for column, name in flags.items()}
    values = {name: value.typed() if isinstance(value, Cell) else value for name, value in given.items()}
    if odd := [name for name, value in values.items() if value not in (0, 1)]:
        raise DataError(f"{line} has {given[odd[0]]!r} for {odd[0]!r}, not 0 or 1. Correct it.")
    return [name for name, value in values.items() if value]


def _parse_labels(value: Any, separator: str | None, line: Line) -> tuple[str, ...]:
    values = value.split(separator) if separator and isinstance(value, str) else nested_value(value)
    values = values if isinstance(values, list) else [] if values is None else [values]
    if any(isinstance(part, list | dict) for part in values):
        raise DataError(f"{line} has {value} as its label, and not a name or a list of names. Correct it.")
    labels = [class_text(part) for part in values if part is not None]
    if errors := list(filter(SPREADSHEET_ERROR.fullmatch, labels)):
        raise DataError(f"{line} has a spreadsheet's error value, {errors[0]}, as its label. Correct it.")
    return tuple(dict.fromkeys(filter(None, labels)))


def _folder(image: File, labels: Collection[str]) -> str:
    """Return the image's folder without the part that names its class, which might pass for a split."""
    return "/".join(part for part in image.folder.split("/") if part not in labels)
