"""Where the official files are, their checksums, and the splits that need each."""

import csv
from pathlib import Path

from hfvision.builders.declaration import Options
from hfvision.builders.downloads import Download
from hfvision.errors import DataError, choices

_TRAIN, _VALIDATION, _TEST = ("train",), ("validation",), ("test",)
_HUB = "https://huggingface.co/datasets"
_TORONTO = "https://www.cs.toronto.edu"

# The MD5s of the annotations, the training images and the validation images.
_COCO = {
    2014: ("0a379cfc70b0e71301e0f377548639bd", "0da8c0bd3d6becc4dcb32757491aca88", "a3d79f5ed8d289b7a7554ce06a5782b3"),
    2017: ("f4bbac642086de4f52a3fdda2de5fa2c", "cced6f7f71b7629ddf16f17bbcfab6b2", "442b8da7639aecaf257c1dceb8ba8c80"),
}
_VOC = {
    2007: ("06-Nov-2007", "c52e279531787c972589f7e41ab4ae64"),
    2008: ("14-Jul-2008", "2629fa636546599198acfcfbfcf1904a"),
    2009: ("11-May-2009", "a3e00b113cfcfebf17e343f59da3caa1"),
    2010: ("03-May-2010", "da459979d0c395079b5c75ee67908abb"),
    2011: ("25-May-2011", "6c3384ef61512963050cb5d687e5bf1e"),
    2012: ("11-May-2012", "6cd6e144f989b92b3379bac3b3de84fd"),
}


def coco(options: Options) -> list[Download]:
    year, site = options.get("year") or 2017, "http://images.cocodataset.org"
    annotations, train, validation = _COCO[year]
    return [
        Download(f"{site}/annotations/annotations_trainval{year}.zip", annotations, _TRAIN + _VALIDATION),
        Download(f"{site}/zips/train{year}.zip", train, _TRAIN),
        Download(f"{site}/zips/val{year}.zip", validation, _VALIDATION),
    ]


def voc(options: Options) -> list[Download]:
    """Only the test images of 2007 come without a login."""
    year = options.get("year") or 2012
    (date, checksum), site = _VOC[year], f"https://thor.robots.ox.ac.uk/pascal/VOC/voc{year}"
    test = Download(f"{site}/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f", _TEST)
    return [Download(f"{site}/VOCtrainval_{date}.tar", checksum, _TRAIN + _VALIDATION), *([test] * (year == 2007))]


def moving_mnist(options: Options) -> list[Download]:
    url = "http://www.cs.toronto.edu/~nitish/unsupervised_video/mnist_test_seq.npy"
    whole_clips = options.get("split_ratio", 1) is None
    return [Download(url, "be083ec986bfe91a449d63653c411eb2", _TRAIN if whole_clips else _TRAIN + _TEST)]


def rf100(options: Options) -> list[Download]:
    if (dataset := options.get("dataset")) is not None and dataset not in RF100:
        raise DataError(f"There is no RF100 dataset {dataset!r}. {choices(dataset, RF100)}")
    return RF100[dataset] if dataset else []


def _read_rf100() -> dict[str, list[Download]]:
    """A checksum is empty where the published one is that of two different files."""
    with Path(__file__).with_name("rf100.csv").open() as file:
        datasets: dict[str, list[Download]] = {}
        for name, repository, split, tag, checksum in csv.reader(file):
            url = f"{_HUB}/Francesco/{repository}/resolve/main/data/{split}-00000-of-00001-{tag}.parquet"
            datasets.setdefault(name, []).append(Download(url, checksum or None, (split,)))
    return datasets


def _idx(site: str, checksums: str) -> list[Download]:
    names = [
        (f"{prefix}-{kind}-ubyte.gz", split)
        for prefix, split in (("train", _TRAIN), ("t10k", _TEST))
        for kind in ("images-idx3", "labels-idx1")
    ]
    return [Download(f"{site}/{name}", md5, split) for (name, split), md5 in zip(names, checksums.split(), strict=True)]


RF100 = _read_rf100()
MNIST = _idx(
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    """f68b3c2dcbeaaa9fbdd348bbdeb94873 d53e105ee54ea40749a09fcbcd1e9432
    9fb629c4189551a2d022fa330f9573f3 ec29112dd5afa0611ce80d1b7f02629c""",
)
FASHION_MNIST = _idx(
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    """8d4fb7e6c68d591d4c3dfef9ec88bf0d 25c81989df183df01b3e8a0aad5dffbe
    bef4ecab320f06d8554ea6380940ec79 bb300cfdad3c16e7a12a480ee83cd310""",
)
KMNIST = _idx(
    "http://codh.rois.ac.jp/kmnist/dataset/kmnist",
    """bdb82020997e1d708af4cf47b453dcf7 e144d726b3acfaa3e44228e80efcd344
    5c965bf0a639b31b8f53240b1b52f4d7 7320c461ea6c1c855c0b718fb2a4b134""",
)
CIFAR10 = [Download(f"{_TORONTO}/~kriz/cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530", _TRAIN + _TEST)]
CIFAR100 = [Download(f"{_TORONTO}/~kriz/cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8", _TRAIN + _TEST)]
PET = [
    Download(f"https://www.robots.ox.ac.uk/~vgg/data/pets/data/{name}.tar.gz", checksum, _TRAIN + _TEST)
    for name, checksum in (
        ("images", "5c4f3ee8e5d25df40f4fd59a7f44e54c"),
        ("annotations", "95a8c909bbe2e81eed6a22bccdf3f68f"),
    )
]
STL10 = [
    Download(
        "http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz",
        "91f7769df0f17e558f3565bffb0c7dfb",
        ("train", "test", "unlabeled"),
    )
]
ADE20K = [
    Download(
        "http://data.csail.mit.edu/places/ADEchallenge/ADEChallengeData2016.zip",
        "219e1696abb36c8ba3a3afe7fb2f4b4606a897c7",
        _TRAIN + _VALIDATION,
    )
]
EUROSAT = [
    Download(f"{_HUB}/torchgeo/eurosat/resolve/main/{name}", checksum, splits)
    for name, checksum, splits in (
        ("EuroSAT.zip", "c8fa014336c82ac7804f0398fcb19387", _TRAIN + _VALIDATION + _TEST),
        ("eurosat-train.txt", "908f142e73d6acdf3f482c5e80d851b1", _TRAIN),
        ("eurosat-val.txt", "95de90f2aa998f70a3b2416bfe0687b4", _VALIDATION),
        ("eurosat-test.txt", "7ae5ab94471417b6e315763121e67c5f", _TEST),
    )
]
PEIXOS = [
    Download(
        f"{_HUB}/Francesco/peixos-fish/resolve/main/dataset.tar.gz",
        "0eb13ea40677178aed2fd47f153fabe2",
        _TRAIN + _VALIDATION + _TEST,
    )
]
