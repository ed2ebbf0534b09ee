"""Makes `load_dataset("hfvision/NAME")` work. `datasets` has no registry for this, so one function is wrapped."""

import functools
import warnings
from pathlib import Path
from typing import Any

import datasets.inspect
import datasets.load

from hfvision.formats.registry.catalog import CATALOG, NAMESPACE, known_name

_BUILDER_MODULE = "hfvision.integrations.datasets_builder"


def install() -> None:
    original = getattr(datasets.load, "dataset_module_factory", None)
    if original is None or not hasattr(datasets.load, "DatasetModule"):
        # Shards and streams do not need the seam, so the import goes on.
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
        configs = [datasets.BuilderConfig(config) for config in CATALOG[name].configs]
        parameters = datasets.load.BuilderConfigsParameters(builder_configs=configs or None)
        return datasets.load.DatasetModule(
            _BUILDER_MODULE, "", {"catalog_name": name, "dataset_name": name}, parameters
        )

    # `datasets.inspect` imported the function under its own name.
    datasets.load.dataset_module_factory = datasets.inspect.dataset_module_factory = dataset_module_factory


def _is_ours(path: Any) -> bool:
    """An unknown name under hfvision/ is ours too, for the sake of the message, unless it is a local folder."""
    if not isinstance(path, str) or not path.startswith(NAMESPACE):
        return False
    return path.removeprefix(NAMESPACE) in CATALOG or not Path(path).exists()
