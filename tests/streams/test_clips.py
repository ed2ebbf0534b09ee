"""Clips of annotated frames, through transforms, tiles and batches."""

from itertools import islice

import numpy as np
import PIL.Image
import pytest
from typer.testing import CliRunner

import hfvision
from hfvision import BoxTarget, ClipWithTargets, DataWarning, ImageWithBoxes, Loader, MaskTarget
from hfvision import transforms as T
from hfvision.cli import app
from hfvision.data import file_raster
from hfvision.data.metainfo import distinct_color
from tests.promises.draws import TRANSFORMS
from tests.support.videos import COLORS, SIZE, moving_frames

LENGTHS = {"a": 9, "b": 6, "c": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    items = []
    for video, length in LENGTHS.items():
        for number, (pixels, boxes) in enumerate(moving_frames(length, ord(video) * 9)):
            masks = [(pixels == COLORS[track]).all(axis=2) for track in boxes]
            extras = {"track_id": np.array(list(boxes)), "video": video, "frame": number}
            target = BoxTarget(list(boxes.values()), [0] * len(boxes), SIZE, masks=masks, extras=extras)
            pixels[0, 0] = ord(video), number, 0
            items.append(ImageWithBoxes(pixels, target, key=f"{video}{number}"))
    out = tmp_path_factory.mktemp("frames") / "out"
    return hfvision.write(items[::2] + items[1::2], out, classes=["owl"], shard_size=200_000, progress=False)


@pytest.fixture
def frames(folder):
    return hfvision.stream(folder)


def places(clips):
    return sorted((clip.extras["video"], *clip.extras["frame_numbers"]) for clip in clips)


def test_clips_cross_neither_a_video_nor_a_gap(frames):
    expected = [(video, n, n + 2, n + 4) for video, length in LENGTHS.items() for n in range(0, length - 4, 3)]
    clips = frames.shuffle().clips(3, stride=3, every=2)
    assert places(clips) == expected
    for clip in clips:
        assert clip.image[:, 0, 0, :2].tolist() == [
            [ord(clip.extras["video"]), n] for n in clip.extras["frame_numbers"]
        ]
    with pytest.warns(DataWarning, match="2 video.*'a0', are too short"):
        clips = frames.filter(lambda info: info["key"] not in ("a2", "c10")).clips(5)
    assert [place[:2] for place in places(clips)] == [("a", 3), ("b", 0), ("c", 0), ("c", 5)]


def assert_painted(clip):
    for pixels, target in zip(clip.image, clip.target, strict=True):
        for track, color in COLORS.items():
            painted = np.abs(pixels.astype(int) - color).max(axis=2) < 40
            for box, mask in zip(
                *(own[target.extras["track_id"] == track] for own in (target.boxes, target.masks)), strict=True
            ):
                assert (painted != mask).sum() <= 2 * (box[2:] - box[:2]).sum()
                left, top, right, bottom = box.round().astype(int)
                painted[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = False
            assert not painted.any()


@pytest.mark.parametrize("tile", [False, True])
def test_painted_objects_stay_under_their_boxes_and_masks(frames, tile):
    clips = frames.clips(4, stride=2)
    clips = clips.tile(100, min_area_ratio=0, keep_empty=0) if tile else clips
    steps = [T.RandomHorizontalFlip(), T.RandomAffine(25, (0.1, 0.1), (0.8, 1.3)), T.RandomResizedCrop(90, (0.5, 1))]
    augmented = clips.shuffle().map(T.Compose([*steps, T.PolygonsToMasks()]))
    assert sum(len(target) for clip in augmented for target in clip.target) > len(clips)
    for clip in augmented:
        assert_painted(clip)
    batch = next(iter(Loader(augmented, 3, 1)))
    for clip, images, target in zip(augmented, batch.images, batch.targets, strict=False):
        assert np.array_equal(images.movedim(1, -1), clip.image)
        for number, own in enumerate(clip.target):
            assert np.array_equal(target["masks"][target["frame_index"] == number], own.masks)
            assert np.array_equal(target["track_id"][target["frame_index"] == number], own.extras["track_id"])


NOT_FOR_CLIPS = ("Compose", "ClampKeyPoints", "RandomCrop balanced", "TrimapToMasks")
FOREIGN = ("FromTorchvision", "FromAlbumentations", "FromPIL")


@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name not in NOT_FOR_CLIPS + FOREIGN])
def test_a_transform_draws_once_for_a_clip(frames, name):
    frame = frames[0]
    clip = TRANSFORMS[name](ClipWithTargets([frame.image] * 2, [frame.target] * 2), rng=3)
    alone = TRANSFORMS[name](frame, rng=3)
    assert np.array_equal(*clip.image)
    for target in clip.target:
        np.testing.assert_allclose(target.boxes, alone.target.boxes, atol=1e-4)
        assert np.array_equal(target.masks, alone.target.masks)


@pytest.mark.parametrize("step", [*map(TRANSFORMS.get, FOREIGN), T.Mosaic(64), T.MixUp(), T.CopyPaste()])
def test_steps_that_cannot_serve_clips_refuse_them(frames, step):
    with pytest.raises(TypeError, match=r"(?i)clip"):
        frames.clips(2).map(step)[0]


def test_labels_and_semantic_masks_get_an_axis_of_time():
    pixels = np.zeros((2, 5, 7, 3), np.uint8)
    assert hfvision.collate([ClipWithTargets(pixels, [3, 4])] * 3).labels.tolist() == [[3, 4]] * 3
    planes = np.arange(70).reshape(2, 5, 7)
    clip = T.RandomHorizontalFlip(1)(ClipWithTargets(pixels, list(map(MaskTarget, planes))))
    assert np.array_equal(hfvision.collate([clip] * 3).semantic, [planes[..., ::-1]] * 3)


def test_hold_out_keeps_a_video_on_one_side(frames):
    for stream in (frames, frames.clips(3), frames.tile(100)):
        first, second = ({item.extras["video"] for item in part} for part in stream.hold_out(0.3))
        assert sorted([*first, *second]) == list(LENGTHS)


@pytest.mark.parametrize("seed", range(4))
def test_hold_out_parts_videos_that_share_a_black_frame_but_not_copies(tmp_path, seed):
    levels = {"a": (0, 1, 2), "copy of a": (0, 1, 2), "b": (0, 3, 3), "c": (4, 0, 5)}
    items = [
        hfvision.ImageWithLabel(np.full((6, 9, 3), level, np.uint8), 0, key=f"{v}{n}", extras={"video": v, "frame": n})
        for v, own in levels.items()
        for n, level in enumerate(own)
    ]
    stream = hfvision.stream(hfvision.write(items, tmp_path / "out", classes=["owl"], progress=False))
    first, second = ({item.extras["video"] for item in part} for part in stream.hold_out(0.5, seed=seed))
    assert first and second and not first & second
    assert ("a" in first) == ("copy of a" in first)


@pytest.mark.parametrize("order", [1, -1])
def test_hold_out_parts_stills_that_are_stored_with_frames(frames, tmp_path, order):
    target = BoxTarget([[1, 2, 5, 4]], [0], (6, 9), masks=[np.ones((6, 9), bool)])
    stills = [ImageWithBoxes(np.full((6, 9, 3), n, np.uint8), target, key=f"still{n}") for n in range(30)]
    stills = hfvision.stream(hfvision.write(stills, tmp_path / "stills", classes=["owl"], progress=False))
    both = hfvision.write(hfvision.concat([stills, frames][::order]), tmp_path / "both", progress=False)
    first, second = ({item.extras.get("video") for item in part} for part in hfvision.stream(both).hold_out(0.5))
    assert first & second == {None}


def test_a_mosaic_has_no_track_twice(frames):
    found = [item.target.extras["track_id"].tolist() for item in frames.map(T.Mosaic(300))]
    assert max(map(len, found)) > 4
    assert all(len(set(ids)) == len(ids) for ids in found)


def test_shared_frames_are_decoded_once(frames, monkeypatch):
    decoded, decode = [], file_raster.decode_photo
    monkeypatch.setattr(file_raster, "decode_photo", lambda file, rows: decoded.append(file.name) or decode(file, rows))
    assert sum(map(len, Loader(frames.clips(4, stride=1).shuffle(), 2))) == 18
    assert len(decoded) == len(set(decoded)) == len(frames)


def test_a_run_resumes_on_another_number_of_ranks(frames):
    def loaders(count):
        clips = frames.clips(4, stride=1).shuffle(3).map(T.RandomCrop(50))
        return [Loader(clips, 6 // count, rank=rank, world_size=count) for rank in range(count)]

    def steps(ranks, count=None):
        batches = zip(*(islice(loader, count) for loader in ranks), strict=True)
        return [
            sorted((k, i.sum().item()) for b in step for k, i in zip(b.keys, b.images, strict=True)) for step in batches
        ]

    before, after = loaders(2), loaders(3)
    seen = steps(before, 2)
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    assert seen + steps(after) == steps(loaders(1))


def test_a_clip_is_drawn_as_a_strip_with_a_colour_for_each_track(frames, folder, tmp_path):
    clip = next(clip for clip in frames.clips(3) if clip.extras["frame"] == 0)
    strip = hfvision.draw_item(clip)
    assert strip.shape[1] > 3 * SIZE[1] > strip.shape[0]
    for number, target in enumerate(clip.target):
        for track, (_, _, right, bottom) in zip(target.extras["track_id"], target.boxes.astype(int), strict=True):
            assert tuple(strip[bottom + 1, number * (SIZE[1] + 2) + right + 1]) == distinct_color(track)
    assert (
        CliRunner().invoke(app, ["show", str(folder), "--count", "3", "--out", str(tmp_path / "a.png")]).exit_code == 0
    )
    assert PIL.Image.open(tmp_path / "a.png").width > 800


def stored_videos(folder, videos, shade, split="train", numbers=range(3), key="{video}/{number}"):
    """Append frames with one track. No two have the same pixels, and the first band is `shade`."""
    items = []
    for video in videos:
        for number in numbers:
            pixels = np.full((6, 9, 3), (shade, ord(video), number), np.uint8)
            extras = {"track_id": np.array([0]), "video": video, "frame": number}
            target = BoxTarget([[1, 2, 5, 4]], [0], (6, 9), extras=extras)
            items.append(ImageWithBoxes(pixels, target, key=key.format(video=video, number=number)))
    options = {"split": split, "mode": "append", "classes": ["owl"], "num_workers": 0, "progress": False}
    return hfvision.stream(hfvision.write(items, folder, **options), split)


def shades_and_videos(frames):
    return {(frame.image[0, 0, 0].item(), frame.extras["video"]) for frame in frames}


JOINS = [hfvision.concat, lambda streams: hfvision.concat(streams).select(range(sum(map(len, streams))))]


@pytest.mark.parametrize("join", [*JOINS, hfvision.mix])
@pytest.mark.parametrize("numbers", [range(3), range(3, 6)])
def test_a_clip_takes_no_frames_of_a_namesake(tmp_path, join, numbers):
    first = stored_videos(tmp_path / "x", "a", 10)
    second = stored_videos(tmp_path / "y", "a", 20, numbers=numbers)
    clips = join([first, second]).clips(2, stride=1)
    assert sorted(clip.image[:, 0, 0, 0].tolist() for clip in clips) == [[10, 10], [10, 10], [20, 20], [20, 20]]


@pytest.mark.parametrize("other", ["split", "copy", "other frames"])
def test_hold_out_keeps_videos_of_one_name_together(tmp_path, other):
    first = stored_videos(tmp_path / "x", "abcde", 10)
    if other == "split":
        second = stored_videos(tmp_path / "x", "abcde", 10, "validation", range(3, 5))
    else:
        second = stored_videos(tmp_path / "y", "edcba", 10 if other == "copy" else 20)
    for seed in range(5):
        parts = hfvision.concat(first, second).hold_out(0.4, seed=seed)
        rest, held = ({frame.extras["video"] for frame in part} for part in parts)
        assert sorted([*rest, *held]) == list("abcde")


def test_a_namesake_that_is_appended_moves_no_video(tmp_path):
    first = stored_videos(tmp_path / "x", "ab", 10)
    second = stored_videos(tmp_path / "y", "cdefg", 20)
    longer = stored_videos(tmp_path / "x", "cdef", 10)
    for seed in range(5):
        before, after = (hfvision.concat(one, second).hold_out(0.4, seed=seed) for one in (first, longer))
        assert all(shades_and_videos(old) <= shades_and_videos(new) for old, new in zip(before, after, strict=True))


def test_hold_out_by_content_keeps_a_video_on_one_side(frames):
    for seed in range(3):
        rest, held = ({item.extras["video"] for item in p} for p in frames.hold_out(0.3, seed=seed, group="content"))
        assert sorted([*rest, *held]) == list(LENGTHS)


@pytest.mark.parametrize("group", [None, "content"])
def test_hold_out_keeps_videos_whole_that_are_appended_to_stills(tmp_path, group):
    target = BoxTarget([[1, 2, 5, 4]], [0], (6, 9), extras={"track_id": np.array([-1])})
    stills = [ImageWithBoxes(np.full((6, 9, 3), n, np.uint8), target, key=f"still{n}") for n in range(12)]
    hfvision.write(stills, tmp_path / "x", classes=["owl"], num_workers=0, progress=False)
    parts = stored_videos(tmp_path / "x", "abcd", 10, numbers=range(6)).hold_out(0.5, group=group)
    rest, held = ({item.extras.get("video") for item in part} for part in parts)
    assert rest & held == {None}


@pytest.mark.parametrize("step", [T.Mosaic(40), T.MixUp()])
def test_mixed_images_of_two_datasets_have_no_track_twice(tmp_path, step):
    both = hfvision.concat(stored_videos(tmp_path / "x", "a", 10), stored_videos(tmp_path / "y", "b", 20))
    found = [item.target.extras["track_id"].tolist() for item in both.map(step)]
    assert max(map(len, found)) > 1
    assert all(len(set(ids)) == len(ids) for ids in found)
