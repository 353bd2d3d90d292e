"""Any crop of a still is the one that Pillow would make of the upright picture."""

import io

import numpy as np
from footage import ffmpeg
from PIL import Image, ImageOps

from raydata.media.config import Augment
from raydata.media.crops import Crop, place
from raydata.media.still_decode import decode_stills
from raydata.media.still_probe import probe_stills


def decoded(path, size, crop):
    (probed,) = probe_stills([(0, path.stat().st_size)], str(path))
    return decode_stills([probed.still], size, [crop], str(path))[0][0]


def by_pillow(path, size, crop):
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    shown = image.size[::-1]
    top, left, height, width = crop.box.in_pixels(shown) if crop.box else (0, 0, *shown)
    box = left, top, left + width, top + height
    scaled = image.resize(crop.scaled_size(shown, size)[::-1], Image.Resampling.BILINEAR, box)
    out = np.empty((*size, 3), np.uint8)
    place(out, np.asarray(scaled), crop)
    return out.astype(int)


def random_case(rng, path, sides):
    """Noise shows a crop that is a fraction of a pixel off. Colours are smooth, as in a photo."""
    height, width = rng.integers(*sides, 2).tolist()
    exif = Image.Exif()
    exif[0x0112] = int(rng.integers(1, 9))
    coarse = Image.fromarray(rng.integers(0, 128, (4, 4, 3), np.uint8))
    colours = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    image = Image.fromarray(colours + rng.integers(0, 100, (height, width, 1), np.uint8))
    image.save(path, exif=exif.tobytes(), subsampling=int(rng.integers(3)), quality=95)
    shown = (width, height) if exif[0x0112] > 4 else (height, width)
    augment = Augment(random_resized_crop=bool(rng.integers(2)), flip=0.5)
    crop = augment.draw(shown, int(rng.integers(2**63)))
    return crop._replace(along=rng.random(), fit=["cover", "letterbox", 60][rng.integers(3)])


def test_lossless_stills_are_within_a_level_or_two_of_pillow_everywhere(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(150):
        path = tmp_path / "a.png"
        crop = random_case(rng, path, (1, 120))
        size = tuple(rng.integers(1, 60, 2).tolist())
        assert np.abs(decoded(path, size, crop) - by_pillow(path, size, crop)).max() <= 2


def test_jpegs_that_stop_below_their_crop_lose_none_of_it(tmp_path):
    rng = np.random.default_rng(1)
    for _ in range(150):
        path = tmp_path / "a.jpg"
        crop = random_case(rng, path, (50, 80))
        size = tuple(rng.integers(45, 60, 2).tolist())
        errors = np.abs(decoded(path, size, crop) - by_pillow(path, size, crop))
        assert max(errors.mean(axis=(1, 2)).max(), errors.mean(axis=(0, 2)).max()) < 1.5


def test_files_of_another_encoder_have_pillows_colours(tmp_path):
    buffer = io.BytesIO()
    coarse = np.random.default_rng(2).integers(30, 226, (4, 5, 3), np.uint8)
    Image.fromarray(coarse).resize((67, 49), Image.Resampling.BICUBIC).save(buffer, "PNG")
    formats = {"png": ["rgb48be", "rgba64be", "ya16be"], "jpg": ["yuvj420p", "yuvj444p"]}
    for suffix, pixel_formats in formats.items():
        for pixel_format in pixel_formats:
            path = tmp_path / f"{pixel_format}.{suffix}"
            ffmpeg("-i", "-", "-pix_fmt", pixel_format, path, feed=buffer.getvalue())
            errors = decoded(path, (49, 67), Crop()) - by_pillow(path, (49, 67), Crop())
            assert np.abs(errors).mean() < 1, pixel_format
