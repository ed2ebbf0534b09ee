import numpy as np

from hfvision import BoxTarget, ImageWithMasks, MaskTarget
from hfvision.targets.base import map_item_rasters
from tests.support.images import texture

PLANE = np.arange(24, dtype=np.uint8).reshape(4, 6)


def test_one_walk_reaches_every_raster_and_leaves_the_item_as_it_was():
    instances = BoxTarget([[0, 0, 2, 3]], [0], (4, 6), extras={"of_instances": PLANE})
    target = MaskTarget(PLANE, instances=instances, extras={"of_target": PLANE})
    item = ImageWithMasks(texture(4, 6), target, rasters={"of_item": PLANE})
    names = []

    def halve(name, raster):
        names.append(name)
        return raster.with_values(raster.to_array() // 2)

    changed = map_item_rasters(item, halve)
    assert sorted(names) == ["image", "of_instances", "of_item", "of_target", "semantic"]
    for version, divisor in ((changed, 2), (item, 1)):
        assert np.array_equal(version.image, texture(4, 6) // divisor)
        assert np.array_equal([version.target.semantic, *version.rasters.values()], [PLANE // divisor] * 4)
