"""Videos in a folder for each class, as UCF101 and Kinetics have them."""

from hfvision.errors import DataError
from hfvision.formats.common.annotations import Annotation, all_annotations, tag_contents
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
    names = given_classes(files, classes) or tuple(sorted({tag for own in all_annotations(splits) for tag in own.tags}))

    def frames_of(video: Annotation) -> list[Annotation]:
        numbered = list(enumerate(video_frames(video.image, frame_codec)))[::every]
        return [
            video._replace(image=own, key=own.path, attributes={"video": video.image.path, "frame": n})
            for n, own in numbered
        ]

    by_video = {
        split: files.report.read_each(own, frames_of, lambda video: video.image) for split, own in splits.items()
    }
    return tag_contents(
        files, {split: [frame for video in own for frame in video] for split, own in by_video.items()}, names
    )


def _sniff(listing: Listing) -> Fit:
    return Fit.IMAGES.when(video_files(listing.files) and not image_files(listing.files))


DATASETS = {"video_folder": Declaration(read, "a label for each frame", sniff=_sniff)}
