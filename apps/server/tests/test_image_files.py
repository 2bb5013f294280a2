"""Image files as people save and send them, with no server. `transformers` is the oracle for their pixels."""

import argparse
import base64
import io
import random
import types
import urllib.parse
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from transformers.image_transforms import convert_to_rgb
from transformers.image_utils import load_image

from pictures import data_url, in_base64, picture, png, saved
from samebits_chat_templates import ChatError, ImagePart
from samebits_engine import VisionInfo
from samebits_server._images import ImageOptions, ImageReader
from samebits_server._images.decoding import upright_rgb
from samebits_server._serve.image_flags import add_image_flags, resolve_image_flags

VISION = VisionInfo(image_token=0, token_pixels=32, min_pixels=2**11, max_pixels=2**18, fingerprint="")


def reader(cache_bytes=0):
    return ImageReader(types.SimpleNamespace(vision=VISION), ImageOptions(), cache_bytes)


def read(*texts, images=None, salt=""):
    images = images or reader()
    measured = images.measure([[ImagePart(text, source="here") for text in texts]], salt)
    decoded = images.decode(measured.values())
    assert all(file.tokens == VISION.tokens(each.image) for file, each in decoded.items())
    return [decoded[measured[text]].image for text in texts]


def pixels_of(file):
    [image] = read(in_base64(file))
    return np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)


RGB, RGBA, OTHER = picture(), picture(channels=4), picture(seed=1)
FILES = {
    "png": saved(RGB),
    "png with alpha": saved(RGBA),
    "png of grey with alpha": saved(RGBA.convert("LA")),
    "png of grey": saved(RGB.convert("L")),
    "png of one bit": saved(RGB.convert("1")),
    "png with a palette": saved(RGB.quantize(16), bits=4),
    "png with a palette and alpha": saved(RGBA.quantize(64)),
    "png with a transparent colour": saved(RGB, transparency=RGB.getpixel((3, 3))),
    "png that moves": saved(RGB, save_all=True, append_images=[OTHER]),
    "png with bytes after it": saved(RGB) + b"\0" * 9,
    "jpeg": saved(RGB, "JPEG"),
    "jpeg that is progressive": saved(RGB, "JPEG", progressive=True),
    "jpeg of grey": saved(RGB.convert("L"), "JPEG"),
    "jpeg of CMYK": saved(RGB.convert("CMYK"), "JPEG"),
    "jpeg with a second picture": saved(RGB, "MPO", save_all=True, append_images=[OTHER]),
    "webp": saved(RGB, "WEBP"),
    "webp with alpha": saved(RGBA, "WEBP", lossless=True),
    "webp that moves": saved(RGB, "WEBP", save_all=True, append_images=[OTHER]),
    "gif that moves": saved(RGB, "GIF", save_all=True, append_images=[OTHER]),
    "gif with a transparent colour": saved(RGB.quantize(4), "GIF", transparency=2),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_has_the_pixels_that_transformers_gives_it(name):
    assert np.array_equal(
        pixels_of(FILES[name]), convert_to_rgb(Image.open(io.BytesIO(FILES[name])), return_numpy=True)
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_an_image_upright(kind):
    seen = set()
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = saved(RGB, kind, exif=exif)
        assert np.array_equal(pixels_of(file), load_image(Image.open(io.BytesIO(file))))
        seen.add(pixels_of(file).tobytes())
    assert len(seen) == 8


def test_a_large_image_has_no_seam():
    image = picture(700, 1000, channels=4)
    assert np.array_equal(upright_rgb(saved(image, compress_level=0)), convert_to_rgb(image, return_numpy=True))


def test_damaged_exif_data_is_ignored():
    assert np.array_equal(pixels_of(saved(RGB, exif=b"Exif\0\0not a TIFF header")), RGB)


@pytest.mark.parametrize("place", [33, -12])
@pytest.mark.parametrize(
    ("kind", "head"), [(b"iCCP", b"profile\0\0"), (b"zTXt", b"layers\0\0"), (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0")]
)
def test_a_png_may_have_megabytes_of_metadata(kind, head, place):
    """Before the pixels, or after them."""
    (exif := Image.Exif())[0x0112] = 6
    file, chunk = saved(RGB, exif=exif), io.BytesIO()
    PngImagePlugin.putchunk(chunk, kind, head + zlib.compress(b"history " * 2**18))
    assert np.array_equal(pixels_of(file[:place] + chunk.getvalue() + file[place:]), np.rot90(RGB, -1))


def test_grey_of_16_bits_is_scaled():
    grey = np.array(RGB.convert("L"))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    assert np.array_equal(pixels_of(saved(deep))[..., 1], grey)
    clear = pixels_of(saved(deep, transparency=int(grey[0, 0]) * 257))[..., 1]
    assert np.array_equal(clear, np.where(grey == grey[0, 0], 255, grey))


def test_every_way_to_write_the_bytes_gives_the_same_image():
    file = FILES["png"] + b"\0" * ((1 - len(FILES["png"])) % 3)
    plain = in_base64(file)
    assert all(sign in plain for sign in ("+", "/", "=="))
    spellings = [
        data_url(file),
        f"data:image/jpeg;base64,{plain}",
        f" DATA:application/octet-stream;name=a.png;BASE64,{plain}\n",
        base64.encodebytes(file).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(file).decode().rstrip("="),
        f"data:;base64,{urllib.parse.quote(plain, safe='')}",
        f"data:image/png,{urllib.parse.quote(file)}",
    ]
    assert {image.pixels for image in read(*spellings)} == {RGB.tobytes()}


def with_size(width, height):
    """A JPEG whose header lies."""
    file = FILES["jpeg"]
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + height.to_bytes(2) + width.to_bytes(2) + file[at + 4 :]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (in_base64(with_size(9000, 9000)), "9000 x 9000, but the limit is 67108864 pixels"),
        (in_base64(with_size(65000, 65000)), "65000 x 65000, but the limit is"),
        (in_base64(with_size(2010, 10)), "one side can be at most 200 times the other"),
        ("A" * 28_000_000, "larger than the limit of 20971520 bytes"),
        (in_base64(saved(RGB, "BMP")), "not a PNG, JPEG, WebP or GIF file"),
        ("data:image/svg+xml,<svg/>", "not a PNG, JPEG, WebP or GIF file"),
        ("data:image/png;base64,", "not a PNG, JPEG, WebP or GIF file"),
        (in_base64(FILES["png"][:20]), "a damaged PNG file"),
        ("data:image/png;base64,é", "not valid base64"),
        ("pictures/cat.png", "paths of files are not read"),
        ("file:cat.png", "this server fetches no URL"),
    ],
    ids=lambda value: value[:24],
)
def test_what_can_be_refused_without_decoding_is(text, cause):
    with pytest.raises(ChatError, match=f"^here: the image .*{cause}"):
        reader().measure([[ImagePart(text, source="here")]], "")


@pytest.mark.parametrize("name", ["png", "jpeg", "webp", "gif with a transparent colour"])
def test_a_file_that_is_cut_short_is_refused(name):
    with pytest.raises(ChatError, match=r"^here: the image is a damaged"):
        pixels_of(FILES[name][: len(FILES[name]) * 2 // 3])


def test_damage_gives_a_refusal_or_an_image_and_in_a_png_never_other_pixels():
    generator, refused = random.Random(0), 0
    for name, file in FILES.items():
        for _ in range(12):
            damaged = bytearray(file)
            damaged[generator.randrange(generator.choice([100, len(file)]))] ^= 1 << generator.randrange(8)
            try:
                pixels = pixels_of(bytes(damaged))
            except ChatError:
                refused += 1
            else:
                assert not name.startswith("png") or np.array_equal(pixels, pixels_of(file))
    assert refused > 100


def test_a_session_that_outgrows_the_cache_still_finds_all_that_fits():
    texts, images = [in_base64(png(seed=seed)) for seed in range(5)], reader(cache_bytes=60_000)
    first = read(*texts, texts[0], images=images)
    for step in (1, 2, 3):
        assert read(*texts, images=images) == first[:5]
        assert images.cache.misses == 5 + 2 * step
        assert 0 < images.cache.used <= 60_000
    read(*texts, images=images, salt="another tenant")
    assert images.cache.misses == 11 + 5


def test_a_session_is_decoded_once_even_if_its_pixels_are_far_larger_than_the_cache():
    texts, images = [in_base64(saved(Image.new("L", (512, 512), shade))) for shade in range(9)], reader(100_000)
    assert read(*texts, images=images) == read(*texts, images=images)
    assert images.cache.misses == 9


def parsed(*flags):
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_image_flags(parser)
    resolve_image_flags(arguments := parser.parse_args(flags))
    return arguments


def test_flags_take_vllms_spellings():
    for value in ("4", "image=4,video=0", '{"image": 4, "video": 1}', '{"image": {"count": 4, "width": 512}}'):
        assert parsed("--limit-mm-per-prompt", value).max_images == 4
    assert parsed("--limit-mm-per-prompt.image", "0").language_model_only
    hosts = parsed("--allowed-media-domains", "Images.Example", "[::1]", "bücher.example").allowed_media_domains
    assert hosts == ["images.example", "::1", "xn--bcher-kva.example"]
    for value in ("-1", "many", '{"images": 4}', "true"):
        with pytest.raises(argparse.ArgumentError, match="is not a number of images"):
            parsed(f"--limit-mm-per-prompt={value}")
    for value in ("*", "https://images.example", "images.example:80", ""):
        with pytest.raises(argparse.ArgumentError, match="is not a host"):
            parsed("--allowed-media-domains", value)
