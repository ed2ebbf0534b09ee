"""Images that are labelled by the folders that they lie in."""

import re

from hfvision.errors import DataError
from hfvision.formats.common.annotations import Annotation
from hfvision.formats.common.class_names import plain_name
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import IMAGE_FOLDERS, group_by_split, is_split_name, split_of

_Tops = dict[str, list[tuple[list[str], File]]]
"""Files by the first folder of their paths, each with the rest of its path."""


def from_folders(
    files: FileTree, images: list[File], report: Reporter, is_in_doubt: bool = False
) -> dict[str, list[Annotation]]:
    """Label images by their folders. `is_in_doubt` means that nothing else tells which folders are the classes."""
    _reject_shards(files, images)
    wrapper, tops = _by_top_folder([(file.path.split("/"), file) for file in images])
    if _are_splits(tops):
        inside = {top: _by_top_folder(paths)[1] for top, paths in tops.items()}
        classes = {name for folders in inside.values() if len(folders) > 1 for name in folders if name}
        entries = [
            (split_of(top) or (top if is_split_name(top) else None), entry)
            for top, folders in inside.items()
            for entry in _with_classes(folders, classes, report)
        ]
    else:
        whole = (files.split_of(wrapper) or "").replace("trainval", "train")
        below = {file: _split_below_class(parts) for paths in tops.values() for parts, file in paths}
        if is_in_doubt and not whole and not any(below.values()):
            _reject_classes_below(tops, files, report)
        entries = [(whole or below[entry.image], entry) for entry in _with_classes(tops, set(), report)]
    return group_by_split(entries, lambda entry: entry.image, "Move it into the folder of a split.", report)


def _split_below_class(parts: list[str]) -> str | None:
    """Return the split that a folder below the class names, as in cat/train/1.jpg."""
    return next(filter(None, (split_of(part, alone=True) for part in parts[:-1])), None)


def _reject_classes_below(tops: _Tops, files: FileTree, report: Reporter) -> None:
    """Refuse folders such as a/cat, a/dog, b/cat and b/dog, where a and b may be splits."""
    inner = [{parts[0] for parts, _ in paths if len(parts) > 1} - IMAGE_FOLDERS for top, paths in tops.items() if top]
    if len(inner) > 1 and len(shared := inner[0].intersection(*inner)) > 1:
        message = (
            f"The folders {', '.join(sorted(tops)[:5])} in {files.root} may be classes or splits, since each "
            f"holds {', '.join(sorted(shared)[:5])}. If those are the classes, name the outer folders "
            "train, val or test. Otherwise list the outer folders in `classes`."
        )
        report.error("unclear_split", files.root, message, whole_file=True)


def _reject_shards(files: FileTree, images: list[File]) -> None:
    """Raise DataError for a WebDataset, whose tars would count as folders and so become its classes."""
    labelled = {(file.folder, file.stem) for file in files if file.suffix in (".cls", ".json", ".txt")}
    for image in images:
        archive = image.location.removesuffix(f"/{image.name}")
        is_numbered = re.search(r"(?<![^/_-])0{3,}\d\.(tar|tgz|tar\.gz)$", archive)
        is_shard = is_numbered or (image.folder, image.stem) in labelled
        if archive.endswith((".tar", ".tgz", ".tar.gz")) and is_shard:
            raise DataError(
                f"{archive} is a shard of a WebDataset, whose name is no class. Read such tars, "
                "uncompressed, with hfvision.index, or unpack them into a folder for each class."
            )


def _are_splits(tops: _Tops) -> bool:
    """Return whether the top folders are splits. One named train is a class if it holds images, among other classes."""
    named = [top for top in tops if split_of(top)]
    others = [top for top in tops if top and not split_of(top)]
    above_folders = any(all(len(parts) > 1 for parts, _ in tops[top]) for top in named)
    if above_folders and others and len(named) == 1:
        raise DataError(
            f"{tops[named[0]][0][1]} lies under {named[0]}, which may be a split or a class like {others[0]}. "
            "Move what is no split out of data_dir, or put all classes into one folder named train."
        )
    return above_folders or bool(named and not others)


def _by_top_folder(paths: list[tuple[list[str], File]]) -> tuple[str, _Tops]:
    """Return the path of the folders around everything, and the files by their first folder below that."""
    wrapper = []
    while paths and all(len(parts) > 2 and parts[0] == paths[0][0][0] for parts, _ in paths):
        wrapper.append(paths[0][0][0])
        paths = [(parts[1:], file) for parts, file in paths]
    tops: _Tops = {}
    for parts, file in paths:
        tops.setdefault(parts[0] if len(parts) > 1 else "", []).append((parts[1:], file))
    return "/".join(wrapper), tops


def _with_classes(tops: _Tops, known: set[str], report: Reporter) -> list[Annotation]:
    """Label images by their top folder. A lone one such as test/images gives none, unless `known` as a class."""
    if len(tops) == 1 and (top := next(iter(tops))) not in known and (top in ("", *IMAGE_FOLDERS) or split_of(top)):
        return [Annotation(file, file) for _, file in tops[top]]
    for _, file in tops.get("", ()):
        report.warning("left_out", file, f"Left out {file}, which lies beside the folders of the classes.", "loose")
    return [Annotation(file, file, tags=(plain_name(top),)) for top in sorted(tops) if top for _, file in tops[top]]
