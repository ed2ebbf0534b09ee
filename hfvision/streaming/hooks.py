"""The three hooks of `hfvision.stream`, as steps on items."""

from hfvision.items.metainfo import GEOMETRIC_TASKS, Metainfo
from hfvision.pipeline.functions import Step, checked_step
from hfvision.pipeline.transform import Part, Transform
from hfvision.transforms.torchvision_bridge import FromTorchvision


def hook_steps(
    metainfo: Metainfo, transform: Step | None, target_transform: Step | None, item_transform: Step | None
) -> list[Transform]:
    """In the order in which they run."""
    steps = []
    hooks: tuple[tuple[str, Part, Step | None], ...] = (
        ("transform", "image", transform),
        ("target_transform", "target", target_transform),
    )
    for name, part, given in hooks:
        if given is None:
            continue
        from_torchvision = part == "image" and type(given).__module__.startswith("torchvision.")
        step = FromTorchvision(given) if from_torchvision else checked_step(given)
        if (moving := step._geometric_step()) and (part == "target" or metainfo.task in GEOMETRIC_TASKS):
            raise ValueError(
                f"{name} changes only the {part}, so {moving} would move image and target apart. "
                f"Give it{' in FromTorchvision(...)' * from_torchvision} as item_transform, which moves them together."
            )
        steps.append(step._given(part))
    return steps if item_transform is None else [*steps, checked_step(item_transform)]
