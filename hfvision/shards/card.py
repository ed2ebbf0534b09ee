"""The dataset card, which makes a shard folder a dataset repository for stock `datasets`."""

from typing import Any

import yaml
from datasets import DatasetInfo, Features, SplitDict, SplitInfo
from datasets.info import DatasetInfosDict

from hfvision.shards.containers import stock_features
from hfvision.shards.manifest import Manifest
from hfvision.shards.schema import describe


def render_card(manifest: Manifest, features: Features) -> str:
    sizes = {
        name: SplitInfo(name, sum(s.bytes for s in split.shards), sum(s.rows for s in split.shards))
        for name, split in manifest.splits.items()
    }
    header: dict[str, Any] = {}
    info = DatasetInfo(features=stock_features(features, manifest.format), splits=SplitDict(sizes))
    DatasetInfosDict(default=info).to_dataset_card_data(header)
    header["dataset_info"]["description"] = describe(manifest.metainfo)
    header["configs"] = [
        {
            "config_name": "default",
            # `datasets` would serve a rebuilt folder's old rows from its cache if nothing here changed.
            "description": f"sha256:{manifest.digest()}",
            "data_files": [{"split": name, "path": f"{name}-[0-9]*.{manifest.format}"} for name in manifest.splits],
        }
    ]
    table = "".join(
        f"| {name} | {size.num_examples} | {len(manifest.splits[name].shards)} | {size.num_bytes} |\n"
        for name, size in sizes.items()
    )
    # Sorted keys would change the meaning: `datasets` takes a feature's type from its first key.
    return (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n"
        f"# {manifest.source.name}\n\n"
        f"{manifest.format.capitalize()} shards built by hfvision. Read them with `datasets.load_dataset(folder)` "
        "or `hfvision.stream(folder)`.\nThe images and annotations keep the terms of their source.\n\n"
        f"| Split | Rows | Shards | Bytes |\n|---|---|---|---|\n{table}"
    )
