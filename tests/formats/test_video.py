"""Video files, and the formats of tracks."""

import json

import av
import numpy as np
import PIL.Image
import pytest

import hfvision
from hfvision import DataError, DataWarning
from hfvision import transforms as T
from hfvision.formats.common import videos
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import local_file
from tests.support.images import HEIGHT, WIDTH, blocks, encode, palette_png, photo, save
from tests.support.videos import SIZE, moving_frames, number_shown, numbered_frame, write_mot, write_video

FRAMES = [numbered_frame(number) for number in range(40)]


def read(name, root, split="train", **options):
    return hfvision.stream(hfvision.build(name, root / "data", root / "out", progress=False, **options), split)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_frames_have_their_numbers_with_b_frames_and_a_variable_rate(tmp_path, suffix):
    times = None if suffix == "avi" else np.random.default_rng(0).integers(5, 200, 40).cumsum()
    path = write_video(tmp_path / f"data/walk/a.{suffix}", FRAMES, times=times)
    with av.open(path) as container:
        assert av.video.frame.PictureType.B in [frame.pict_type for frame in container.decode(video=0)]
    stream = read("video_folder", tmp_path, every=3, shard_size=6000, num_workers=2)
    assert [(item.extras["frame"], number_shown(item.image)) for item in stream] == [(n, n) for n in range(0, 40, 3)]
    frames = videos.video_frames(local_file(path.name, path), "png")
    for number in np.random.default_rng(1).permutation(40):
        assert number_shown(hfvision.ImageWithLabel(frames[number].read(), None).image) == number


def test_a_video_is_decoded_once_and_turned_upright(tmp_path, monkeypatch):
    write_video(tmp_path / "data/walk/a.mp4", [np.rot90(frame) for frame in FRAMES], rotation=-90)
    starts = []
    monkeypatch.setattr(videos, "_open", lambda file, open=videos._open: starts.append(1) or open(file))
    stream = read("video_folder", tmp_path, num_workers=0)
    assert [(item.size, number_shown(item.image)) for item in stream] == [(SIZE, n) for n in range(40)]
    assert len(starts) == 2  # one to count the frames


@pytest.mark.parametrize("content", [b"", b"ffconcat version 1.0\nfile b.mp4\n"])
def test_what_is_no_video_is_named(tmp_path, content):
    write_video(tmp_path / "data/walk/b.mp4", FRAMES[:2])
    save(tmp_path / "data/walk/a.mp4", content)
    with pytest.raises(DataError, match=r"a\.mp4 is no video"):
        read("video_folder", tmp_path)


def test_mot_with_a_video_counts_from_one_and_keeps_no_unannotated_frame(tmp_path):
    write_video(tmp_path / "data/walk/walk.mp4", FRAMES[:9])
    save(tmp_path / "data/walk/gt/gt.txt", "2,4,1,11,20,30,1,1,1\n3,5,6,6,9,9,0,8,1\n5,4,3,11,20,30,1,1,1\n")
    with pytest.warns(DataWarning, match="is not annotated.*5 such"):
        items = list(read("mot", tmp_path, keep_unannotated=True))
    assert [(item.extras["frame"], number_shown(item.image)) for item in items] == [(2, 1), (3, 2), (4, 3), (5, 4)]
    assert [item.target.iscrowd.tolist() for item in items] == [[0], [1], [], [0]]
    assert items[0].target.boxes.tolist() == [[0, 10, 20, 40]]
    save(tmp_path / "data/walk/seqinfo.ini", "[Sequence]\nseqLength=10\n")
    with pytest.raises(DataError, match="states 10 frames, but there are 9"):
        read("mot", tmp_path, overwrite=True)


def test_mot_is_exported_as_it_was_read(tmp_path):
    for name in "ab":
        write_mot(tmp_path / "data" / name, moving_frames(3))
    stream = read("mot", tmp_path)
    assert [item.target.extras["track_id"].tolist() for item in stream] == [[1, 2], [1], [1, 2], [4, 5], [4], [4, 5]]
    out = hfvision.export(stream, tmp_path / "again", "mot", progress=False)
    for name in ("b/gt/gt.txt", "a/img1/000002.png"):
        assert (out / "train" / name).read_bytes().strip() == (tmp_path / "data" / name).read_bytes().strip()


def test_mot_takes_the_split_from_above_the_sequence(tmp_path):
    for seed, folder in enumerate(("train/walk", "val/train_station")):
        write_mot(tmp_path / "data" / folder, moving_frames(1, seed))
    assert [item.extras["video"] for item in read("mot", tmp_path)] == ["walk"]


def test_mot_refuses_frames_of_another_size_than_stated(tmp_path):
    write_mot(tmp_path / "data/a", moving_frames(1))
    save(tmp_path / "data/a/seqinfo.ini", "[Sequence]\nimWidth=384\nimHeight=288\n")
    with pytest.raises(DataError, match=r"is 192x144, but .*seqinfo\.ini says 384x288"):
        read("mot", tmp_path)


@pytest.mark.parametrize("separator", [";", "\t"])
def test_mot_reads_no_decimal_comma_as_a_separator(tmp_path, separator):
    write_mot(tmp_path / "data/a", moving_frames(1))
    save(tmp_path / "data/a/gt/gt.txt", "1 2 21,5 11 30 40 1 1".replace(" ", separator))
    with pytest.raises(DataError, match="line 1: '21,5' is not a number"):
        read("mot", tmp_path)


def test_mot_has_named_classes_in_ten_columns_too(tmp_path):
    write_mot(tmp_path / "data/a", moving_frames(1))
    save(tmp_path / "data/a/gt/gt.txt", "1, 2, 21, 11, 30, 40, 1, 2, 0, 0\n,,,\n")
    assert read("mot", tmp_path, classes=["owl", "hen"])[0].target.labels.tolist() == [1]


@pytest.mark.filterwarnings("ignore:In the MOT export")
def test_mot_exports_no_id_twice_in_a_frame(tmp_path):
    write_mot(tmp_path / "data/a", moving_frames(1))
    out = hfvision.export(read("mot", tmp_path).map(T.Mosaic(300)), tmp_path / "again", "mot", progress=False)
    ids = [line.split(",")[1] for line in (out / "train/a/gt/gt.txt").read_text().split()]
    assert len(set(ids)) == len(ids) > 2


def cvat_xml(tracks, stop=9):
    meta = (
        f"<meta><task><start_frame>0</start_frame><stop_frame>{stop}</stop_frame><source>a.mp4</source></task></meta>"
    )
    return f"<annotations>{meta}{tracks}</annotations>"


def test_cvat_keyframes_are_interpolated_on_the_video(tmp_path):
    write_video(tmp_path / "data/a.mp4", FRAMES[:10])
    box = '<box frame="{}" keyframe="1" outside="{}" xtl="{}" ytl="1" xbr="90" ybr="6"/>'.format
    tracks = f'<track id="0" label="owl">{box(1, 0, 10)}{box(5, 0, 30)}{box(7, 1, 30)}{box(8, 0, 50)}</track>'
    save(tmp_path / "data/annotations.xml", cvat_xml(tracks))
    items = list(read("cvat", tmp_path))
    assert [item.target.boxes[:, 0].tolist() for item in items] == [
        [],
        [10],
        [15],
        [20],
        [25],
        [30],
        [30],
        [],
        [50],
        [50],
    ]
    assert [(item.extras["video"], number_shown(item.image)) for item in items] == [("a.mp4", n) for n in range(10)]
    save(tmp_path / "data/annotations.xml", cvat_xml(tracks, stop=8))
    with pytest.raises(DataError, match=r"has 10 frames, but .* is for 9"):
        read("cvat", tmp_path, overwrite=True)


def test_cvat_frames_between_the_keyframes_of_a_polygon_are_no_background(tmp_path):
    write_video(tmp_path / "data/a.mp4", FRAMES[:4])
    shapes = "".join(f'<polygon frame="{n}" keyframe="1" points="{n},1;50,2;9,40"/>' for n in (0, 3))
    save(tmp_path / "data/annotations.xml", cvat_xml(f'<track id="0" label="owl">{shapes}</track>', stop=3))
    with pytest.warns(DataWarning, match="is not annotated"):
        assert [item.extras["frame"] for item in read("cvat", tmp_path)] == [0, 3]


def cvat_box(frame, outside=0):
    return f'<box label="owl" frame="{frame}" outside="{outside}" xtl="2" ytl="1" xbr="9" ybr="6"/>'


def places(stream):
    return [(item.extras["video"], item.extras["frame"]) for item in stream]


def test_cvat_projects_tell_the_video_of_frames_without_tracks(tmp_path):
    for frame in range(9):
        photo(tmp_path / f"data/images/frame_{frame:06d}.png", frame)
    tasks = "".join(f"<task><id>{n}</id><name>{name}</name><size>3</size></task>" for n, name in enumerate("abc"))
    tracks = "".join(
        f'<track id="{task}" task_id="{task}" label="owl">{cvat_box(frame)}</track>' for task, frame in ((0, 0), (1, 5))
    )
    meta = f"<meta><project><tasks>{tasks}</tasks></project></meta>"
    save(tmp_path / "data/annotations.xml", f"<annotations>{meta}{tracks}</annotations>")
    with pytest.warns(DataWarning, match="is not annotated.*3 such"):
        assert places(read("cvat", tmp_path, every=2)) == [("a", 0), ("a", 2), ("b", 3), ("b", 5)]


def test_cvat_for_images_knows_the_frames_of_a_video(tmp_path):
    for frame in range(3):
        photo(tmp_path / f"data/images/frame_{frame:06d}.png", frame)
    images = "".join(f'<image name="frame_{frame:06d}">{cvat_box(frame)}</image>' for frame in range(3))
    save(tmp_path / "data/annotations.xml", cvat_xml(images).replace("<task>", "<task><mode>interpolation</mode>"))
    assert places(read("cvat", tmp_path, every=2)) == [("a.mp4", 0), ("a.mp4", 2)]


def test_cvat_jobs_on_one_video_file_are_one_video(tmp_path):
    write_video(tmp_path / "data/a.mp4", FRAMES[:4])
    for start in (0, 2):
        meta = f"<meta><job><start_frame>{start}</start_frame><stop_frame>{start + 1}</stop_frame></job></meta>"
        track = f'<track id="0" label="owl">{cvat_box(start)}</track>'
        save(tmp_path / f"data/job{start}.xml", f"<annotations>{meta}{track}</annotations>")
    assert places(read("cvat", tmp_path)) == [("a.mp4", frame) for frame in range(4)]


def write_cvat_export(root, folder, frames, said, kind="job", seed=0, as_images=False):
    """An export with its images. `said` is what it tells of its task, and `seed` stands for the video."""
    for frame in frames:
        photo(root / f"data/train/{folder}/images/frame_{frame:06d}.PNG", 100 * seed + frame)
    span = f"<start_frame>{frames[0]}</start_frame><stop_frame>{frames[-1]}</stop_frame>"
    body = f'<track id="0" label="owl">{"".join(map(cvat_box, frames))}</track>'
    if as_images:
        body = "".join(f'<image name="frame_{frame:06d}">{cvat_box(frame)}</image>' for frame in frames)
    meta = f"<meta><{kind}><mode>interpolation</mode>{span}{said}</{kind}></meta>"
    save(root / f"data/train/{folder}/annotations.xml", f"<annotations>{meta}{body}</annotations>")


@pytest.mark.parametrize("as_images", [False, True])
def test_cvat_jobs_with_their_images_are_one_video_if_their_task_is_one(tmp_path, as_images):
    first, second = (f"<created>2024-03-01 10:00:00.00000{n}+00:00</created>" for n in (1, 2))
    write_cvat_export(tmp_path, "job1", range(5), first, as_images=as_images)
    write_cvat_export(tmp_path, "job2", range(3, 9), first, as_images=as_images)  # jobs overlap
    write_cvat_export(tmp_path, "job3", range(9, 12), second, seed=1, as_images=as_images)
    with pytest.warns(DataWarning, match="has that frame too.*2 such"):
        stream = read("cvat", tmp_path, every=2)
    assert places(stream) == [
        *(("train/job1", frame) for frame in (0, 2, 4, 6, 8)),
        ("train/job3", 9),
        ("train/job3", 11),
    ]
    assert sorted(map(len, stream.hold_out(0.4))) == [2, 5]


def test_cvat_jobs_that_tell_nothing_of_their_video_are_refused(tmp_path):
    write_cvat_export(tmp_path, "job1", range(2), "")
    write_cvat_export(tmp_path, "job2", range(2, 4), "")
    with pytest.raises(DataError, match=r"job1/annotations\.xml and .*job2.* of one video.*<source>"):
        read("cvat", tmp_path)


def test_cvat_tasks_of_one_source_are_one_video_unless_their_frames_differ(tmp_path):
    for folder, frames, seed in (("a", range(2), 0), ("b", range(2, 4), 0), ("c", range(1), 1)):
        write_cvat_export(tmp_path, folder, frames, "<source>walk.mp4</source>", "task", seed)
    other = "train/c/annotations.xml/walk.mp4"
    assert places(read("cvat", tmp_path)) == [*(("walk.mp4", frame) for frame in range(4)), (other, 0)]


def write_cvat_project(root, shapes):
    """A project of two videos with four frames each, and one track in the first."""
    for frame in range(8):
        photo(root / f"data/images/frame_{frame:06d}.png", frame)
    tasks = "".join(f"<task><id>{n}</id><name>{name}</name><size>4</size></task>" for n, name in enumerate("ab"))
    tracks = f'<track id="0" task_id="0" label="owl">{shapes}</track>'
    tracks += f'<track id="1" task_id="1" label="hen">{cvat_box(7)}</track>'
    meta = f"<meta><project><tasks>{tasks}</tasks></project></meta>"
    save(root / "data/annotations.xml", f"<annotations>{meta}{tracks}</annotations>")


def test_cvat_keyframes_of_a_project_reach_to_the_end_of_their_video(tmp_path):
    box = '<box frame="{}" keyframe="1" xtl="{}" ytl="1" xbr="30" ybr="6"/>'.format
    write_cvat_project(tmp_path, box(0, 4) + box(2, 10))
    lefts = [item.target.boxes[:, 0].tolist() for item in read("cvat", tmp_path)]
    assert lefts == [[4], [7], [10], [10], [], [], [], [2]]


def test_cvat_polygons_of_a_project_are_in_every_frame_that_is_kept(tmp_path):
    polygon = '<polygon frame="{0}" keyframe="{1}" points="{0},1;30,2;9,20"/>'.format
    write_cvat_project(tmp_path, polygon(0, 1) + polygon(1, 0) + polygon(2, 0) + polygon(3, 1))  # as CVAT writes it
    assert [item.target.boxes[:, 0].tolist() for item in read("cvat", tmp_path)][:4] == [[0], [1], [2], [3]]
    write_cvat_project(tmp_path, polygon(0, 1) + polygon(3, 1))
    with pytest.warns(DataWarning, match="track 0, frame 1 is not annotated.*export it again.*2 such"):
        assert places(read("cvat", tmp_path, overwrite=True))[:3] == [("a", 0), ("a", 3), ("b", 4)]


def write_youtube_vis(root, videos, tracks):
    """`videos` are pairs of an id and a folder, and `tracks` the ids of those in video 1, which have no box."""
    for seed, (_, folder) in enumerate(videos):
        photo(root / f"data/JPEGImages/{folder}/0.jpg", seed)
    track = {"video_id": 1, "category_id": 1, "bboxes": [None], "segmentations": [[[2, 1, 9, 1, 9, 6]]]}
    document = {
        "videos": [{"id": n, "file_names": [f"{name}/0.jpg"], "height": HEIGHT, "width": WIDTH} for n, name in videos],
        "annotations": [track | {"id": n} for n in tracks],
        "categories": [{"id": 1, "name": "owl"}],
    }
    save(root / "data/train.json", json.dumps(document))


def test_youtube_vis_keeps_a_mask_without_a_box(tmp_path):
    write_youtube_vis(tmp_path, [(1, "a")], [1])
    assert read("youtube_vis", tmp_path)[0].target.boxes.tolist() == [[2, 1, 9, 6]]


@pytest.mark.parametrize(
    ("videos", "tracks"), [([(1, "a"), (1, "b")], [1]), ([(1, "a"), (2, "a")], [1]), ([(1, "a")], [1, 1])]
)
def test_youtube_vis_refuses_repeats(tmp_path, videos, tracks):
    write_youtube_vis(tmp_path, videos, tracks)
    with pytest.raises(DataError, match=r"train\.json, video . has the (id or the frames|annotation 1 twice)"):
        read("youtube_vis", tmp_path)


def test_youtube_vos_keeps_no_mask_of_only_the_objects_that_enter(tmp_path):
    for frame in range(3):
        photo(tmp_path / f"data/JPEGImages/a/{frame}.jpg", frame)
    for frame in range(2):
        save(tmp_path / f"data/Annotations/a/{frame}.png", palette_png(blocks([0, frame + 1, 0])))
    objects = {"1": {"frames": ["0", "1", "2"]}, "2": {"frames": ["1", "2"]}}
    save(tmp_path / "data/meta.json", json.dumps({"videos": {"a": {"objects": objects}}}))
    with pytest.warns(DataWarning, match="is not annotated"):
        assert places(read("youtube_vos", tmp_path)) == [("a", 0)]


def test_davis_ids_of_16_bits_do_not_clash(tmp_path):
    for name, track in (("a", 257), ("b", 1)):
        photo(tmp_path / f"data/JPEGImages/{name}/0.jpg", track)
        mask = blocks([0, 1, 0]).astype(np.uint16) * track
        save(tmp_path / f"data/Annotations/{name}/0.png", encode(mask, "PNG"))
    assert len({item.target.extras["track_id"].item() for item in read("davis", tmp_path)}) == 2


def test_davis_tells_a_white_object_from_void_by_its_video(tmp_path):
    masks = {"a/0": ([0, 2, 255], "L"), "a/1": ([0, 255, 0], "L"), "b/0": ([0, 255, 0], "L"), "c/0": ([0, 255, 0], "P")}
    for seed, (name, (values, mode)) in enumerate(masks.items()):
        photo(tmp_path / f"data/JPEGImages/{name}.jpg", seed)
        path = save(tmp_path / f"data/Annotations/{name}.png", b"")
        PIL.Image.fromarray(blocks(values).astype(np.uint8)).convert(mode).save(path)
    assert [item.target.iscrowd.tolist() for item in read("davis", tmp_path)] == [[0, 1], [1], [0], [0]]


def test_davis_looks_at_the_first_mask_of_a_video_once(tmp_path, monkeypatch):
    for frame in range(6):
        photo(tmp_path / f"data/JPEGImages/a/{frame}.jpg", frame)
        save(tmp_path / f"data/Annotations/a/{frame}.png", encode(blocks([0, 255, 0]).astype(np.uint8), "PNG"))
    names = []
    monkeypatch.setattr(File, "read", lambda file, *most, read=File.read: names.append(file.name) or read(file, *most))
    stream = read("davis", tmp_path, num_workers=0)
    assert [item.target.extras["source_track_id"].tolist() for item in stream] == [[1]] * 6
    assert names.count("0.png") == names.count("5.png") + 1


def test_davis_has_lists_void_and_frames_without_masks(tmp_path):
    root = tmp_path / "data/DAVIS"
    for seed, (name, word) in enumerate((("bear", "train"), ("boat", "val"))):
        save(root / f"ImageSets/2017/{word}.txt", name)
        save(root / f"Annotations/480p/{name}/00000.png", palette_png(blocks([0, 2, 255])))
        for frame in (0, 1):
            photo(root / f"JPEGImages/480p/{name}/0000{frame}.jpg", 2 * seed + frame)
    with pytest.warns(DataWarning, match="is not annotated"):
        (item,) = read("auto", tmp_path, "validation")
    assert item.key == "boat/00000.jpg"
    assert (item.target.extras["source_track_id"].tolist(), item.target.iscrowd.tolist()) == ([2, -1], [0, 1])
    assert np.array_equal(item.target.masks[0], blocks([0, 1, 0]))


def test_cvat_subsets_keep_their_frames_of_one_number(tmp_path):
    for seed, subset in enumerate(("train", "val")):
        photo(tmp_path / f"data/images/{subset}/frame_000000.png", seed)
    tracks = "".join(f'<track id="0" subset="{name}" label="owl">{cvat_box(0)}</track>' for name in ("train", "val"))
    save(tmp_path / "data/annotations.xml", f"<annotations>{tracks}</annotations>")
    train = read("cvat", tmp_path)
    assert not np.array_equal(train[0].image, hfvision.stream(tmp_path / "out", "validation")[0].image)
