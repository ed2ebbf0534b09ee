"""One numbering of the classes for all parts, and each part's index in it."""

from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa

from hfvision.errors import DataError
from hfvision.items.metainfo import Metainfo, with_classes
from hfvision.shards.index import table_bytes
from hfvision.targets.base import Relabeling
from hfvision.targets.classes import extended
from hfvision.targets.object_facts import list_parts
from hfvision.targets.table import task_kind
from hfvision.writing.indexing.parts import Part


def joint_metainfo(parts: Sequence[Part], earlier: Metainfo | None) -> Metainfo:
    """Classes are matched by name. Those that were found among the values are sorted, after any earlier ones."""
    found = sorted({name for part in parts if part.names_unordered for name in part.metainfo.classes})
    joint, first = earlier, "the folder" if earlier else parts[0].name
    for part in parts:
        own = part.metainfo
        if part.names_unordered and (joint is None or not set(own.classes) <= set(joint.classes)):
            own = msgspec.structs.replace(own, classes=tuple(found), palette=with_classes("", found).palette)
        try:
            joint = own if joint is None else extended(joint, own)
        except ValueError as error:
            raise DataError(
                f"{part.name} does not go with {first}: {error}. Name the target with columns=, or keep them apart."
            ) from None
    assert joint
    return joint


def renumbered_index(part: Part, index: bytes, metainfo: Metainfo) -> bytes:
    labels, kind = Relabeling(part.metainfo, metainfo).labels, task_kind(metainfo)
    if np.array_equal(labels, np.arange(len(labels))) and part.metainfo.ignore_index == metainfo.ignore_index:
        return index
    if kind.classifies not in ("image", "tags", "objects"):
        raise DataError(
            f"{part.name} numbers its classes otherwise than the rest, and an index cannot change its masks or bags. "
            "Write all parts with the same classes, or copy them with hfvision.write(hfvision.concat(...))."
        )
    table = pa.ipc.open_file(index).read_all()
    chunks = [_renumbered(chunk, pa.array(labels)) for chunk in table[kind.column].chunks]
    return table_bytes(
        table.set_column(table.schema.get_field_index(kind.column), kind.column, pa.chunked_array(chunks))
    )


def _renumbered(values: pa.Array, labels: pa.Array) -> pa.Array:
    if pa.types.is_struct(values.type):
        fields = {field.name: values.field(field.name) for field in values.type}
        fields["category"] = _renumbered(fields["category"], labels)
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))
    if pa.types.is_list(values.type):
        offsets, flat = list_parts(values)
        return pa.ListArray.from_arrays(offsets, _renumbered(flat, labels))
    return labels.take(values)
