"""The named datasets: for each its format, addresses, checksums and classes."""

from functools import partial

from hfvision.builders import (
    cifar,
    cityscapes,
    coco,
    dota,
    fer2013,
    flickr,
    hub_parquet,
    idx,
    image_folder,
    mask_folder,
    moving_mnist,
    pet,
    stl10,
    visdrone,
    voc,
    yolo,
)
from hfvision.builders.declaration import Declaration
from hfvision.builders.official import addresses, classes
from hfvision.builders.semantic import MaskRules

_ALL = ("train", "validation", "test")
_VOC_NAMES = r"VOC(devkit|trainval|test|20\d\d).*"
_IDX_NAMES = r".*mnist.*|(train|t10k)-.*"
_coco = partial(Declaration, downloads=addresses.coco, config_option="year")
_voc = partial(Declaration, downloads=addresses.voc, config_option="year", own_names=_VOC_NAMES)
_ADE20K = MaskRules(classes.ADE20K, classes.ADE20K_PALETTE, reduce_zero_label=True)

DATASETS = {
    "coco_detection": _coco(partial(coco.read_objects, "boxes"), "boxes"),
    "coco_segmentation": _coco(partial(coco.read_objects, "masks"), "boxes, masks"),
    "coco_keypoints": _coco(partial(coco.read_objects, "keypoints"), "boxes, keypoints"),
    "coco_captions": _coco(coco.read_captions, "captions"),
    "voc_detection": _voc(voc.read_detection, "boxes"),
    "voc_segmentation": _voc(voc.read_segmentation, "semantic, masks"),
    "pascal_context": Declaration(
        partial(voc.read_context, classes.PASCAL_CONTEXT, classes.ADE20K_PALETTE[:60]),
        "semantic",
        splits=("train", "validation"),
        how_to_get="Its masks are no download: convert trainval_merged.json with MMSegmentation's pascal_context.py, "
        "which writes SegmentationClassContext and ImageSets/SegmentationContext into VOCdevkit/VOC2010.",
        config_option="num_classes",
        own_names=_VOC_NAMES,
    ),
    "cityscapes": Declaration(
        cityscapes.read,
        "semantic, masks",
        splits=(*_ALL, "train_extra"),
        how_to_get="Log in at https://www.cityscapes-dataset.com/downloads/ and put leftImg8bit_trainvaltest.zip and "
        "gtFine_trainvaltest.zip into one folder, unpacked or not. For mode='coarse', add gtCoarse.zip and "
        "leftImg8bit_trainextra.zip.",
        config_option="mode",
    ),
    "ade20k": Declaration(
        partial(mask_folder.read_ade20k, _ADE20K), "semantic", addresses.ADE20K, own_names="ADEChallengeData2016.*"
    ),
    "segmentation_folder": Declaration(mask_folder.read_folder, "semantic"),
    "oxford_pet": Declaration(
        partial(pet.read, classes.PET),
        "label, semantic, boxes",
        addresses.PET,
        config_option="target_type",
        own_names="oxford-iiit-pet",
    ),
    "fer2013": Declaration(
        fer2013.read,
        "label",
        splits=("train", "test"),
        how_to_get="Log in at Kaggle, open the competition "
        "challenges-in-representation-learning-facial-expression-recognition-challenge, and put fer2013.tar.gz, "
        "icml_face_data.csv, or train.csv with test.csv into a folder.",
        own_names="fer2013.*",
    ),
    "stl10": Declaration(stl10.read, "label", addresses.STL10, own_names="stl10.*"),
    "moving_mnist": Declaration(
        moving_mnist.read, "clips", addresses.moving_mnist, own_names="MovingMNIST|mnist_test_seq.npy"
    ),
    "mnist": Declaration(partial(idx.read, "", classes.MNIST), "label", addresses.MNIST, own_names=_IDX_NAMES),
    "fashion_mnist": Declaration(
        partial(idx.read, "fashion", classes.FASHION_MNIST), "label", addresses.FASHION_MNIST, own_names=_IDX_NAMES
    ),
    "kmnist": Declaration(partial(idx.read, "k", classes.KMNIST), "label", addresses.KMNIST, own_names=_IDX_NAMES),
    "cifar10": Declaration(partial(cifar.read, 10), "label", addresses.CIFAR10, own_names="cifar-10-.*"),
    "cifar100": Declaration(partial(cifar.read, 100), "label", addresses.CIFAR100, own_names="cifar-100-.*"),
    "eurosat": Declaration(
        image_folder.read_eurosat, "label", addresses.EUROSAT, own_names=r"2750|eurosat(?!-.*txt).*"
    ),
    "image_folder": Declaration(image_folder.read_folder, "label"),
    "flickr8k": Declaration(
        partial(flickr.read, "flickr8k"),
        "captions",
        splits=_ALL,
        how_to_get="Ask the University of Illinois for it through its form, and put Flickr8k_Dataset.zip and "
        "Flickr8k_text.zip into one folder, unpacked or not.",
    ),
    "flickr30k": Declaration(
        partial(flickr.read, "flickr30k"),
        "captions",
        splits=_ALL,
        how_to_get="Ask the University of Illinois for it through its form, and put flickr30k-images.tar.gz and its "
        "captions into one folder. For the usual splits, add dataset_flickr30k.json from "
        "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip.",
    ),
    "rf100": Declaration(
        partial(hub_parquet.read, addresses.RF100),
        "boxes",
        addresses.rf100,
        splits=_ALL,
        how_to_get="To download one instead, give its name as the config or as `dataset`: "
        f"{', '.join(addresses.RF100)}.",
        config_option="dataset",
        configs=tuple(addresses.RF100),
    ),
    "rf100_peixos": Declaration(partial(coco.read_objects, "masks"), "boxes, masks", addresses.PEIXOS),
    "yolo": Declaration(yolo.read, "boxes, masks, keypoints, rotated boxes", config_option="label_type"),
    "dota": Declaration(
        dota.read,
        "rotated boxes",
        splits=_ALL,
        how_to_get="Get it from https://captain-whu.github.io/DOTA/, and give each split a folder with "
        "images and labelTxt.",
    ),
    "visdrone": Declaration(
        visdrone.read,
        "boxes",
        splits=_ALL,
        how_to_get="Get VisDrone2019-DET-train.zip and the other splits from "
        "https://github.com/VisDrone/VisDrone-Dataset, and put them into one folder, unpacked or not.",
    ),
}
