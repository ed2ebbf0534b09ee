"""Images with one label each."""

from hfvision.formats.image_folder.readers import DATASETS

__all__ = ["DATASETS"]
