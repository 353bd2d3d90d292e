"""Stills are samples of one frame, with the pixels that Pillow shows."""

import io
import json

import numpy as np
import pyarrow as pa
import pytest
from failing_bucket import serving
from footage import numbers_in, write_video
from helpers import epoch, ingest, plain, write_tar
from PIL import Image, ImageOps
from pyarrow import parquet

import raydata
from raydata.cli.first_config import write_config
from raydata.kinds.video.view import VideoObjective

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

SIZE = (48, 64)
STILLS = {"kind": "video", "images": True, "size": SIZE}


def photo(seed=0, size=SIZE):
    """Smooth colours, with no symmetry."""
    coarse = np.random.default_rng(seed).integers(30, 226, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def whole(data, split="train"):
    return epoch(data, data.splits[split], split=split, shuffle=False)[0]


def by_name(data):
    batch = whole(data)
    names = [path.rpartition("/")[2] for path in batch["path"]]
    return dict(zip(names, batch["video"][:, 0].numpy(), strict=True))


def gap(pixels, image):
    return np.abs(pixels.astype(float) - np.asarray(image)).mean()


def upright(content):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")


def turned(orientation, format, size=SIZE):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = photo(orientation, size[::-1] if 4 < orientation < 9 else size)
    return encoded(stored, format, exif=exif.tobytes(), quality=95, compression="raw")


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("stills") / "a.mp4", 12).read_bytes()


def test_every_exif_orientation_is_applied_in_every_format(tmp_path):
    formats = {"jpg": "JPEG", "png": "PNG", "webp": "WEBP", "tif": "TIFF"}
    files = {
        f"{orientation}.{suffix}": turned(orientation, format)
        for orientation in range(10)
        for suffix, format in formats.items()
    }
    data = ingest(STILLS | {"index_paths": write_files(tmp_path / "raw", files)}, tmp_path / "out")
    gaps = {name: gap(pixels, upright(files[name])) for name, pixels in by_name(data).items()}
    assert gaps.keys() == files.keys()
    assert {name for name, value in gaps.items() if value > (1 if "jpg" in name else 0)} == set()


def test_every_sort_of_pixel_gives_pillows_colours(tmp_path):
    image = photo()
    files = {
        "420.jpg": encoded(image, "JPEG", subsampling=2),
        "422.JPEG": encoded(image, "JPEG", subsampling=1),
        "444.jfif": encoded(image, "JPEG", subsampling=0),
        "progressive.jpg": encoded(image, "JPEG", progressive=True),
        "grey.jpg": encoded(image.convert("L"), "JPEG"),
        "cmyk.jpg": encoded(image.convert("CMYK"), "JPEG"),
        "rgb.jpg": encoded(image, "JPEG", keep_rgb=True),
        "trailer.jpg": encoded(image, "JPEG") + b"a camera's notes",
        "two.jpg": encoded(image, "MPO", save_all=True, append_images=[photo(1)]),
        "really a png.jpg": encoded(image),
        "palette.png": encoded(image.quantize(16)),
        "bits.png": encoded(image.convert("1")),
        "lossy.webp": encoded(image, "WEBP"),
        "lossless.webp": encoded(image, "WEBP", lossless=True),
        "plain.bmp": encoded(image, "BMP"),
    }
    data = ingest(STILLS | {"index_paths": write_files(tmp_path / "raw", files)}, tmp_path / "out")
    gaps = {name: gap(pixels, upright(files[name])) for name, pixels in by_name(data).items()}
    assert gaps.keys() == files.keys()
    assert {name: value for name, value in gaps.items() if value > 1} == {}
    assert data.report["codecs"] == {"jpeg": 9, "png": 3, "webp": 2, "bmp": 1}


def test_transparency_is_white_and_16_bits_are_scaled(tmp_path):
    colours = np.asarray(photo())
    alpha = np.broadcast_to(np.linspace(0, 255, SIZE[1]).astype(np.uint8), SIZE)
    clear = Image.fromarray(np.dstack([colours, alpha]))
    grey = colours[..., 0]
    files = {
        "alpha.png": encoded(clear),
        "alpha.webp": encoded(clear, "WEBP", lossless=True),
        "keyed.png": encoded(Image.new("P", SIZE[::-1]), transparency=0),
        "deep.png": encoded(Image.fromarray(grey.astype(np.uint16) * 257)),
    }
    data = ingest(STILLS | {"index_paths": write_files(tmp_path / "raw", files)}, tmp_path / "out")
    pixels = by_name(data)
    on_white = 255 - (255 - colours) * (alpha[..., None] / 255)
    assert max(gap(pixels["alpha.png"], on_white), gap(pixels["alpha.webp"], on_white)) < 0.5
    assert (pixels["keyed.png"] == 255).all()
    assert (pixels["deep.png"] == grey[..., None]).all()


@pytest.mark.parametrize("orientation", [1, 6, 7])
def test_a_large_jpeg_is_cropped_where_pillow_would_crop_it(orientation, tmp_path):
    """They are decoded at a half, a quarter and an eighth of their size."""
    sizes = [(150, 203), (301, 277), (603, 805)]
    files = {f"{size[0]}.jpg": turned(orientation, "JPEG", size) for size in sizes}
    config = STILLS | {"index_paths": write_files(tmp_path / "raw", files), "resize": 64}
    for name, pixels in by_name(ingest(config, tmp_path / "out")).items():
        image = upright(files[name])
        width, height = (64 * side // min(image.size) for side in image.size)
        scaled = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        top, left = round((height - SIZE[0]) / 2), round((width - SIZE[1]) / 2)
        assert gap(pixels, scaled[top:, left:][: SIZE[0], : SIZE[1]]) < 1.5, name


def labelled_photos():
    return {f"{'cat' if n < 2 else 'dog'}/{n}.png": encoded(photo(n)) for n in range(4)}


def as_folders(root, photos):
    captions = {name.replace(".png", ".txt"): f"Photo {name[4]}\n" for name in photos}
    return {"index_paths": write_files(root, photos | captions), "keep_columns": {"text": "txt"}}


def as_table(root, photos):
    rows = "".join(f"Photo {name[4]},{name},{name[:3]}\n" for name in photos)
    write_files(root, photos | {"index.csv": f"text,picture,label\n{rows}"})
    return {"index_paths": root / "index.csv", "keep_columns": ["text"]}


def as_records_without_suffixes(root, photos):
    rows = [{"image": name[:5], "label": name[:3], "text": f"Photo {name[4]}"} for name in photos]
    files = {name[:5]: content for name, content in photos.items()}
    write_files(root, files | {"index.json": json.dumps(rows)})
    return {"index_paths": root / "index.json", "keep_columns": ["text"]}


def as_tar(root, photos):
    members = {}
    for name, content in photos.items():
        members |= {f"{name[4]}.png": content, f"{name[4]}.cls": name[:3]}
        members[f"{name[4]}.txt"] = f"Photo {name[4]}"
    root.mkdir()
    return {"index_paths": write_tar(root / "0.tar", members), "keep_columns": {"text": "txt"}}


def as_bytes(root, photos):
    rows = [
        {"image": {"bytes": content, "path": name}, "label": name[:3], "text": f"Photo {name[4]}"}
        for name, content in photos.items()
    ]
    root.mkdir()
    parquet.write_table(pa.Table.from_pylist(rows), root / "0.parquet")
    return {"index_paths": root / "0.parquet", "keep_columns": ["text"]}


LAYOUTS = [as_folders, as_table, as_records_without_suffixes, as_tar, as_bytes]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stills_come_with_their_labels_and_captions(layout, tmp_path):
    data = ingest(STILLS | layout(tmp_path / "raw", labelled_photos()), tmp_path / "out")
    batch = whole(data)
    assert np.array_equal(batch["video"], [[np.asarray(photo(number))] for number in range(4)])
    assert (data.classes, batch["label"].tolist()) == (["cat", "dog"], [0, 0, 1, 1])
    assert batch["text"] == [f"Photo {number}" for number in range(4)]
    assert data.report["warnings"] == []


@pytest.mark.parametrize("layout", [as_folders, as_table, as_tar, as_bytes])
def test_stills_that_were_not_asked_for_name_the_option(layout, tmp_path):
    config = STILLS | layout(tmp_path / "raw", labelled_photos())
    with pytest.raises(raydata.RaydataError, match="`images: true`"):
        ingest(config | {"images": False}, tmp_path / "out")
    assert ingest(config, tmp_path / "out").splits == {"train": 4}


@pytest.mark.parametrize("layout", [as_folders, as_table, as_tar, as_bytes])
def test_init_recognises_stills(layout, tmp_path):
    layout(tmp_path / "raw", labelled_photos())
    write_config(str(tmp_path / "raw"), str(tmp_path / "first.yaml"))
    data = ingest(tmp_path / "first.yaml", tmp_path / "out")
    batch = whole(data)
    assert (batch["video"].shape[:2], data.classes) == ((4, 1), ["cat", "dog"])
    assert batch.get("text", batch.get("txt"))[3] == "Photo 3"


def test_init_builds_the_paths_of_stills_from_ids_and_not_from_any_numbers(tmp_path):
    files = {f"pictures/{number}.png": encoded(photo(number)) for number in range(4)}
    files["index.csv"] = "id,label\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(4))
    files["flats.csv"] = "rooms,price\n" + "".join(f"{n % 4},{100.5 + n}\n" for n in range(40))
    root = write_files(tmp_path / "raw", files)
    assert "pictures/{id}.png" in write_config(str(root / "index.csv"), str(tmp_path / "a.yaml"))
    assert "kind: table" in write_config(str(root / "flats.csv"), str(tmp_path / "b.yaml"))


def test_a_list_may_name_stills_videos_and_folders_of_frames(video, tmp_path):
    frames = {f"frames/{number}.png": encoded(photo(number)) for number in range(3)}
    files = {"my cat.jpg": encoded(photo(), "JPEG"), "b.mp4": video}
    files["list.txt"] = "my cat.jpg 0\nb.mp4 1\nframes 2\n"
    index = write_files(tmp_path / "raw", files | frames) / "list.txt"
    config = STILLS | {"index_paths": index, "clip_len": 2, "frame_skip": 1}
    data = ingest(config, tmp_path / "out")
    batch = whole(data)
    assert batch["frame_indices"].tolist() == [[0, 0], [5, 6], [0, 1]]
    assert batch["label"].tolist() == [0, 1, 2]
    assert "1 stills are repeated" in data.report["warnings"][0]


def test_stills_among_videos_are_neither_dropped_in_silence_nor_cut_the_videos(video, tmp_path):
    files = {"a.mp4": video, "b.png": encoded(photo(size=(64, 96))), "b.txt": "A still"}
    config = {"kind": "video", "index_paths": write_files(tmp_path / "raw", files)}
    data = ingest(config | {"size": [64, 96]}, tmp_path / "out")
    assert "1 of them are images: set `images: true`" in data.report["warnings"][0]
    with pytest.raises(raydata.ConfigError, match=r"a.mp4 is a video. Give `buckets`"):
        ingest(config | {"size": [64, 96], "images": True}, tmp_path / "out")
    buckets = [{"clip_len": 1}, {"clip_len": 3}]
    config |= {"size": [64, 96], "images": True, "buckets": buckets, "fps": 25, "cache": "raw"}
    still, clip = epoch(ingest(config, tmp_path / "out"), 1, shuffle=False)
    assert np.array_equal(still["video"], [[np.asarray(photo(size=(64, 96)))]])
    assert numbers_in(clip["video"]).tolist() == [[4, 5, 6]]
    assert (still["txt"], clip["txt"]) == (["A still"], [""])


def test_in_a_tar_an_image_beside_a_video_is_its_thumbnail(video, tmp_path):
    members = {"0.mp4": video, "0.png": encoded(photo(0)), "1.png": encoded(photo(1))}
    config = STILLS | {"index_paths": write_tar(tmp_path / "a.tar", members), "clip_len": 1}
    assert list(by_name(ingest(config, tmp_path / "out"))) == ["0.mp4", "1.png"]
    chosen = ingest(config | {"path_column": "png"}, tmp_path / "out")
    assert list(by_name(chosen)) == ["0.png", "1.png"]


def test_bad_stills_are_rejected_by_name(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8))
    files = {
        "good.png": encoded(noise),
        "cut.jpg": encoded(noise, "JPEG")[:1500],
        "cut.png": encoded(noise)[:1500],
        "cut.webp": encoded(noise, "WEBP")[:500],
        "page.jpg": "<html>404</html>",
        "empty.jpg": "",
        "floats.tif": encoded(noise.convert("F"), "TIFF"),
        "phone.heic": b"\0\0\0\x18ftypheic" + bytes(40),
        "huge.png": encoded(Image.new("1", (8200, 8200))),
    }
    config = STILLS | {"index_paths": write_files(tmp_path / "raw", files), "max_bad_fraction": 1}
    data = ingest(config, tmp_path / "out")
    rejected = data.report["rejected"]
    assert {item["source"].split("/")[-1]: item["reason"].split(":")[0] for item in rejected} == {
        **dict.fromkeys(("cut.jpg", "cut.png", "cut.webp", "page.jpg"), "damaged"),
        **dict.fromkeys(("floats.tif", "phone.heic"), "unsupported"),
        "empty.jpg": "empty",
        "huge.png": "too large",
    }
    assert list(by_name(data)) == ["good.png"]


@pytest.fixture
def album(tmp_path):
    sizes = [(48, 64), (200, 150), (97, 131), (64, 64)]
    files = {f"{n}.jpg": turned(n + 1, "JPEG", sizes[n % 4]) for n in range(8)}
    return STILLS | {"index_paths": write_files(tmp_path / "raw", files), "size": [32, 32]}


def test_a_still_that_changed_costs_only_itself(album, tmp_path):
    data = ingest(album | {"max_bad_fraction": 0.5}, tmp_path / "out")
    before = by_name(data)
    (album["index_paths"] / "2.jpg").write_bytes(encoded(photo(9), "JPEG"))
    (album["index_paths"] / "5.jpg").unlink()
    with raydata.Loader(data, 8, shuffle=False, num_actors=0) as loader:
        (batch,) = loader
        assert [item["reason"].split(":")[0] for item in loader.skipped] == ["changed", "missing"]
    assert np.array_equal(batch["video"][:, 0], [before[f"{n}.jpg"] for n in (0, 1, 3, 4, 6, 7)])


def test_random_crops_of_stills_are_the_same_on_any_world_size(album, tmp_path):
    augment = {"random_resized_crop": True, "flip": 0.5}
    data = ingest(album | {"augment": augment, "clips_per_video": 2}, tmp_path / "out")
    for options in ({}, {"clips_per_read": 2}):
        varied = data.with_options(**options)
        (together,) = epoch(varied, 16)
        alone = [epoch(varied, 16, rank=rank, world_size=16)[0]["video"][0] for rank in (1, 6)]
        assert np.array_equal(together["video"][[1, 6]], alone)
        assert len({pixels.numpy().tobytes() for pixels in together["video"]}) == 16


def test_caches_give_the_stills_without_their_files(album, tmp_path):
    decoded = whole(ingest(album, tmp_path / "out"))
    raw = ingest(album | {"cache": "raw"}, tmp_path / "raw-cache")
    compact = ingest(album | {"cache": "compact"}, tmp_path / "compact")
    album["index_paths"].rename(tmp_path / "gone")
    assert plain(whole(raw)) == plain(decoded)
    errors = whole(compact)["video"].float() - decoded["video"]
    assert 10 * np.log10(255**2 / float(errors.square().mean())) >= 38


def test_a_later_ingest_reads_only_new_stills_and_knows_moved_ones(album, tmp_path):
    first = ingest(album, tmp_path / "out")
    assert ingest(album, tmp_path / "out").version == first.version
    (album["index_paths"] / "0.jpg").rename(album["index_paths"] / "moved.jpg")
    (album["index_paths"] / "new.png").write_bytes(encoded(photo(9)))
    later = ingest(album, tmp_path / "out")
    ids = later.samples().select(["path", "sample_id"]).to_pylist()
    ids = {row["path"].rpartition("/")[2]: row["sample_id"] for row in ids}
    assert (ids["moved.jpg"], ids["new.png"]) == (0, 8)
    assert np.array_equal(
        by_name(later)["moved.jpg"], by_name(ingest(album, tmp_path / "b"))["moved.jpg"]
    )
    assert later.report["tasks"]["reused"] >= 7


@pytest.mark.parametrize("layout", [as_folders, as_tar])
def test_stills_are_read_in_place_from_object_storage(layout, tmp_path):
    config = STILLS | layout(tmp_path / "raw", labelled_photos())
    with serving(tmp_path) as bucket:
        batch = whole(
            ingest(config | {"index_paths": bucket.uri(tmp_path / "raw")}, tmp_path / "out")
        )
    assert np.array_equal(batch["video"], [[np.asarray(photo(number))] for number in range(4)])
    assert batch["text"] == [f"Photo {number}" for number in range(4)]


def test_a_still_that_a_request_holds_is_read_as_one(album, tmp_path):
    def predict(rows):
        sent = ingest(STILLS | {"index_paths": rows["path"].to_pylist()}, tmp_path / "sent")
        assert np.array_equal(whole(sent)["video"], [[np.asarray(photo())]])
        return rows

    objective = VideoObjective(ingest(album, tmp_path / "out"))
    answer = objective.predict_request(pa.table({"video": [encoded(photo())]}), predict)
    assert answer["path"].to_pylist() == ["0"]


def test_a_still_in_two_splits_is_refused(tmp_path):
    files = {"train/a/0.png": encoded(photo()), "train/a/1.png": encoded(photo(1))}
    files |= {"test/a/2.png": encoded(photo()), "test/a/3.png": encoded(photo(3))}
    with pytest.raises(raydata.InputError, match="share frames with another split"):
        ingest(STILLS | {"index_paths": write_files(tmp_path / "raw", files)}, tmp_path / "out")


def test_init_proposes_buckets_that_fit_the_shapes(video, tmp_path):
    sizes = [(90, 160), (160, 90), (120, 120)]
    files = {f"{n}.jpg": encoded(photo(n, sizes[n % 3]), "JPEG") for n in range(9)}
    root = write_files(tmp_path / "raw", files)
    assert "\n# buckets: [" in write_config(str(root), str(tmp_path / "plain.yaml"))
    write_config(str(root), str(tmp_path / "stills.yaml"), buckets=True)
    buckets = ingest(tmp_path / "stills.yaml", tmp_path / "out").report["buckets"]
    assert [bucket["videos"] for bucket in buckets] == [3, 3, 3]
    assert max(bucket["cropped"] for bucket in buckets) < 0.07
    (root / "clip.mp4").write_bytes(video)
    write_config(str(root), str(tmp_path / "mixed.yaml"))
    batches = epoch(ingest(tmp_path / "mixed.yaml", tmp_path / "out"), 4, shuffle=False)
    assert [batch["video"].shape[:2] for batch in batches] == [(3, 1)] * 3 + [(1, 5)]
