"""Support for `load_dataset("hfvision/NAME")`."""

import functools
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets

from hfvision.formats.registry import CATALOG, NAMESPACE, known_name

_BUILDER_MODULE = "hfvision.integrations.datasets_builder"


def install() -> None:
    """Wrap the function with which `datasets` finds builders, since it has no registry for them."""
    original = getattr(getattr(datasets, "load", None), "dataset_module_factory", None)
    if original is None:
        # Shards and streams work without it, so the import goes on.
        warnings.warn(
            f"load_dataset('hfvision/...') cannot work with datasets {datasets.__version__}, which has changed how it "
            "finds builders. Upgrade hfvision, or make shards with hfvision.build and load their folder.",
            stacklevel=2,
        )
        return

    @functools.wraps(original)
    def dataset_module_factory(path: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(path):
            return original(path, *args, **kwargs)
        name = known_name(path)
        with explain_changed_internals(f"load_dataset({path!r})"):
            importlib.import_module(_BUILDER_MODULE)
            configs = [datasets.BuilderConfig(config) for config in CATALOG[name].configs]
            parameters = datasets.load.BuilderConfigsParameters(builder_configs=configs or None)
            arguments = {"catalog_name": name, "dataset_name": name}
            return datasets.load.DatasetModule(_BUILDER_MODULE, "", arguments, parameters)

    datasets.load.dataset_module_factory = dataset_module_factory
    if hasattr(datasets, "inspect"):  # it has imported the function under its own name
        datasets.inspect.dataset_module_factory = dataset_module_factory


def _is_ours(path: Any) -> bool:
    """Claim every name under hfvision/ that is no local folder, so that an unknown one gets our message."""
    if not isinstance(path, str) or not path.startswith(NAMESPACE):
        return False
    return path.removeprefix(NAMESPACE) in CATALOG or not Path(path).exists()


@contextmanager
def explain_changed_internals(feature: str) -> Iterator[None]:
    """Turn a failure to find a private part of `datasets` into an ImportError that names the feature."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{feature} cannot work with datasets {datasets.__version__}, which has changed a private part that it "
            f"needs ({error}). Upgrade hfvision, or make shards with hfvision.build and read them with hfvision.stream."
        ) from error
