"""The YOLO format."""

from hfvision.formats.files.listing import Fit, Listing
from hfvision.formats.registry.declaration import Declaration
from hfvision.formats.yolo.reader import read


def sniff(listing: Listing) -> Fit:
    """A label and four or more shares of the image's sides."""
    return Fit.FORMAT.when(listing.shows(".txt", r"\A\s*\d+(\.0+)?([ \t]+-?([01]?\.\d+|[01]|[\d.]+e-\d+)){4}(\s|$)"))


DATASETS = {
    "yolo": Declaration(read, "boxes, masks, keypoints, rotated boxes", config_option="label_type", sniff=sniff)
}
