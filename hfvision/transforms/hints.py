"""What to write for a transform that other libraries have, and this one has not."""

from collections.abc import Iterable

from hfvision.errors import guess

_REMEDIES = {
    ("Normalize",): "Give Loader(normalize=(mean, std)), which does it on the device.",
    ("ToTensor", "ToTensorV2", "ToImage", "PILToTensor", "ToPureTensor"): "Leave it out: a batch holds tensors.",
    ("ToDtype", "ConvertImageDtype"): "For floats from 0 to 1, give Loader(normalize=(0, 1)).",
    ("SanitizeBoundingBoxes", "ClampBoundingBoxes"): "Leave it out: every step clips boxes, and drops empty ones.",
    ("Lambda",): "Any function from item to item is a step as it is.",
    ("MixUp", "CutMix"): "Apply torchvision's to batch.images and batch.labels.",
}


def missing_transform(name: str, known: Iterable[str]) -> str:
    other = f"{guess(name, known)}Another of torchvision's works as FromTorchvision(v2.NAME(...))."
    remedy = next((remedy for names, remedy in _REMEDIES.items() if name in names), other)
    return f"hfvision.transforms has no {name!r}. {remedy}"
