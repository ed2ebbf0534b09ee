"""Images with depth maps and no labels. Each map becomes the raster `depth`."""

from functools import partial

from datasets import ClassLabel, Image

from hfvision.data.metainfo import Metainfo
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, Fit, Listing
from hfvision.formats.common.images import RowImage, Sample, image_records
from hfvision.formats.common.raster_pairs import DEPTH_WORDS, MASK_WORDS, find_rasters, has_rasters, raster_column
from hfvision.formats.common.records import Contents
from hfvision.formats.common.split_lists import apply_loose_lists
from hfvision.formats.common.splits import PathOption
from hfvision.shards.schema import Row, image_features


def read(files: FileTree, *, image_dir: PathOption = None, depth_dir: PathOption = None) -> Contents:
    def columns(depth: File, image: RowImage) -> Row:
        return {"label": None, "depth": raster_column(depth, "depth", files.options, image)}

    pairs = apply_loose_lists(find_rasters(files, DEPTH_WORDS, {"image_dir": image_dir, "depth_dir": depth_dir}))
    splits = {
        split: [Sample(image, partial(columns, depth), extra_bytes=depth.size) for image, depth, _ in found if depth]
        for split, found in pairs.annotated_splits().items()
    }
    metainfo = Metainfo(task="classification", rasters=(("depth", "depth"),))
    return Contents(image_features(label=ClassLabel(names=[]), depth=Image()), metainfo, image_records(files, splits))


def _sniff(listing: Listing) -> Fit:
    return Fit.MASKS.when(has_rasters(listing.files, DEPTH_WORDS) and not has_rasters(listing.files, MASK_WORDS))


DATASETS = {"depth_folder": Declaration(read, "depth", sniff=_sniff)}
