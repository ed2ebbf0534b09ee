"""The Pascal VOC format."""

from functools import partial

from hfvision.formats.files.downloads import Download
from hfvision.formats.files.listing import Fit, Listing
from hfvision.formats.registry.declaration import Declaration, Options
from hfvision.formats.voc.detection import read_detection
from hfvision.formats.voc.segmentation import read_segmentation

OWN_NAMES = r"VOC(devkit|trainval|test|20\d\d).*"
_RELEASES = {
    2007: ("06-Nov-2007", "c52e279531787c972589f7e41ab4ae64"),
    2008: ("14-Jul-2008", "2629fa636546599198acfcfbfcf1904a"),
    2009: ("11-May-2009", "a3e00b113cfcfebf17e343f59da3caa1"),
    2010: ("03-May-2010", "da459979d0c395079b5c75ee67908abb"),
    2011: ("25-May-2011", "6c3384ef61512963050cb5d687e5bf1e"),
    2012: ("11-May-2012", "6cd6e144f989b92b3379bac3b3de84fd"),
}


def _downloads(options: Options) -> list[Download]:
    """Only the test images of 2007 come without a login."""
    year = options.get("year") or 2012
    (date, checksum), site = _RELEASES[year], f"https://thor.robots.ox.ac.uk/pascal/VOC/voc{year}"
    test = Download(f"{site}/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f", ("test",))
    trainval = Download(f"{site}/VOCtrainval_{date}.tar", checksum, ("train", "validation"))
    return [trainval, test] if year == 2007 else [trainval]


def _sniff_boxes(listing: Listing) -> Fit:
    return Fit.FORMAT.when(listing.shows(".xml", r"<annotation[\s>]"))


def _sniff_masks(listing: Listing) -> Fit:
    return Fit.FORMAT.when(listing.has(r"/segmentationclass(png)?/"))


_declare = partial(Declaration, downloads=_downloads, config_option="year", own_names=OWN_NAMES, format="VOC")

DATASETS = {
    "voc_detection": _declare(read_detection, "boxes", sniff=_sniff_boxes),
    "voc_segmentation": _declare(read_segmentation, "semantic, masks", sniff=_sniff_masks),
}
