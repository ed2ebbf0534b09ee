"""Videos in a folder for each class, as UCF101 and Kinetics have them."""

from itertools import chain
from operator import attrgetter

from hfvision.errors import DataError
from hfvision.formats.common.annotations import Annotation, tag_contents, tag_labels
from hfvision.formats.common.class_names import ClassesOption, given_classes
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file_tree import FileTree, Fit, Listing
from hfvision.formats.common.images import image_files
from hfvision.formats.common.records import Contents
from hfvision.formats.common.videos import Every, FrameCodec, video_files, video_frames
from hfvision.formats.image_folder.class_folders import from_folders


def read(
    files: FileTree, *, classes: ClassesOption = None, every: Every = 1, frame_codec: FrameCodec = "jpeg"
) -> Contents:
    if not (videos := video_files(files)):
        raise DataError(f"{files.root} holds no videos. Check data_dir.")
    files.report.account_for(*videos)
    splits = from_folders(files, videos, files.report, classes is None)
    names = given_classes(files, classes) or tuple(sorted(tag_labels(splits)))

    def frames_of(video: Annotation) -> list[Annotation]:
        return [
            video._replace(image=frame, key=frame.path, attributes={"video": video.image.path, "frame": number})
            for number, frame in list(enumerate(video_frames(video.image, frame_codec)))[::every]
        ]

    by_video = files.report.read_splits(splits, frames_of, attrgetter("image"))
    return tag_contents(files, {split: list(chain(*frames)) for split, frames in by_video.items()}, names)


def _sniff(listing: Listing) -> Fit:
    return Fit.IMAGES.when(video_files(listing.files) and not image_files(listing.files))


DATASETS = {"video_folder": Declaration(read, "a label for each frame", sniff=_sniff)}
