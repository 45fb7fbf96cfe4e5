"""Images and clips whose pixels are sound are read as a viewer shows them, whatever else is in the file."""

import io
import struct
import weakref
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from m4.data.batching.encoding import DocumentEncoder
from m4.data.document import Picture, Video
from m4.data.settings import EncodingSettings
from m4.errors import UsageError
from m4.models.vision.backend import ImageSettings
from m4.processing.images import image_size, load_image
from tests.clips import level_of, write_clip

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")
STORED = Image.fromarray(np.kron(np.array([[0, 50, 100], [150, 200, 250]], np.uint8), np.ones((8, 8), np.uint8)))
TURNED = np.rot90(STORED, -1)
EVERY_FRAME = ImageSettings(size=1, max_frames=100, video_fps=10)
BYTE, TEXT, SHORT, LONG = 1, 2, 3, 4


def saved(format, **options):
    STORED.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def exif(*entries):
    """Each entry is a tag, a type, a count and at most four bytes."""
    listed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + listed + bytes(4)


def png_chunk(kind, body, damage=0):
    return len(body).to_bytes(4) + kind + body + (zlib.crc32(kind + body) ^ damage).to_bytes(4)


def assert_shows(file, expected):
    image = load_image(file)
    assert image.size == image_size(file) == expected.shape[::-1]
    assert np.abs(np.asarray(image)[..., 0].astype(int) - expected).mean() < 4
    assert load_image(image) == image


TURN = (0x112, SHORT, 1, b"\6")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "entries",
    [
        [TURN, (0x11A, TEXT, 3, b"72"), (0x128, SHORT, 1, b"\2")],
        [TURN, (0x11A, BYTE, 1, b"\1"), (0x128, SHORT, 1, b"\2")],
        [(0x10F, SHORT, 1, b"\7"), TURN],
        [TURN, (0x8769, LONG, 1, b"\xff\xff\xff\x7f"), (0x8825, TEXT, 2, b"x")],
        [(0x10F, TEXT, 100, b"\xff\xff"), TURN],
        [(0x112, TEXT, 2, b"6")],
        [(0x112, BYTE, 1, b"\6")],
    ],
)
def test_an_image_with_odd_exif_is_upright(format, entries):
    assert_shows(saved(format, exif=exif(*entries)), TURNED)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_unreadable_exif_leaves_an_image_as_it_is_stored(format):
    for block in (b"Exif\0\0not exif at all", b"Exif\0\0II*", exif((0x112, SHORT, 1, b"\x63"))):
        assert_shows(saved(format, exif=block), np.asarray(STORED))


def test_odd_chunks_and_segments_are_passed_over():
    png, jpeg = saved("PNG", exif=exif(TURN)), saved("JPEG", exif=exif(TURN))
    for chunk in (
        png_chunk(b"tEXt", b"Title\0x", damage=1),
        png_chunk(b"zTXt", b"Notes\0\0" + zlib.compress(bytes(2**21))),
        png_chunk(b"iCCP", b"profile\0\7"),
        png_chunk(b"pHYs", b"\1"),
    ):
        assert_shows(png[:33] + chunk + png[33:], TURNED)
        assert_shows(png[:-12] + chunk + png[-12:], TURNED)
    for segment in (b"\xff\xe0\0\7JFIF\0", b"\xff\xee\0\7Adobe", b"\xff\xe2\0\x0eICC_PROFILE\0"):
        assert_shows(jpeg[:2] + segment + jpeg[2:], TURNED)
    for cut in (png[: png.index(b"IDAT") + 12], jpeg[:-8]):
        with pytest.raises(UsageError, match="Cannot decode"):
            load_image(cut)


@pytest.mark.parametrize(("tag", "kind", "value"), [(700, TEXT, "<x/>"), (700, SHORT, 5), (40965, LONG, 2**30)])
def test_a_tiff_with_odd_tags_is_upright(tag, kind, value):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    # It is written under a free number next to its own, since Pillow would mend it.
    tags.tagtype[tag + 1] = kind
    tags[0x112], tags[tag + 1] = 6, value
    file = saved("TIFF", tiffinfo=tags).replace(struct.pack("<HH", tag + 1, kind), struct.pack("<HH", tag, kind), 1)
    assert_shows(file, TURNED)


def test_a_tiffs_pages_are_not_its_thumbnails():
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for width, kind in ((30, 2), (3, 1), (20, 2)):
            Image.new("L", (width, 10), width).save(writer, "TIFF", tiffinfo={254: kind})
            writer.newFrame()
    pages = Picture(file.getvalue()).pages()
    assert [(page.size(), page.load().getpixel((0, 0))[0]) for page in pages] == [((30, 10), 30), ((20, 10), 20)]
    with pytest.raises(UsageError, match="more pages than max_pictures=2"):
        Picture(file.getvalue()).pages(2)
    assert Picture(saved("TIFF")).pages() == [Picture(saved("TIFF"))]


@pytest.mark.parametrize("fusion", ["cross_attention", "inline"])
def test_the_processor_shows_every_page_of_a_tiff(backbones, tmp_path, fusion):
    _, processor = backbones.compose(fusion=fusion)
    pages = [Image.new("RGB", (20, 10), colour) for colour in ("red", "green", "blue")]
    pages[0].save(path := tmp_path / "scan.tif", save_all=True, append_images=pages[1:])
    expected = processor(text="a<image><image><image><image>b", images=[*pages, STORED], return_tensors="pt")
    for file in (path, str(path), path.read_bytes()):
        found = processor(text="a<image><image>b", images=[file, STORED], return_tensors="pt")
        assert found.keys() == expected.keys() and all(found[name].equal(expected[name]) for name in expected)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("flips", [(), (1,), (0,)])
def test_a_display_matrix_turns_and_mirrors(tmp_path, degrees, flips):
    with av.open(str(path := tmp_path / "a.mp4"), "w") as clip:
        stream = clip.add_stream("libx264", rate=10, width=STORED.width, height=STORED.height)
        stream.set_display_rotation(degrees, hflip=1 in flips, vflip=0 in flips)
        for _ in range(3):
            clip.mux(stream.encode(av.VideoFrame.from_image(STORED)))
        clip.mux(stream.encode())
    video, expected = Video(path).sampled(EVERY_FRAME, 10**6, 60), np.flip(np.rot90(STORED, degrees // 90), flips)
    assert video.clip.size == expected.shape[::-1]
    assert max(np.abs(np.asarray(each)[..., 0].astype(int) - expected).mean() for each in video.frames(10**6)) < 6


def with_longer_sound(path, codec, sound_codec):
    """Two seconds of frames, and six of sound."""
    with av.open(str(path), "w") as clip:
        frames = clip.add_stream(codec, rate=25, width=32, height=16)
        sound = clip.add_stream(sound_codec, rate=44100, layout="mono", bit_rate=64000)
        for number in range(150):
            if number < 50:
                frame = av.VideoFrame.from_ndarray(np.full((16, 32, 3), 4 * number, np.uint8))
                frame.pts, frame.time_base = number, Fraction(1, 25)
                clip.mux(frames.encode(frame))
            noise = av.AudioFrame.from_ndarray(np.zeros((1, 1764), np.float32), "fltp", "mono")
            noise.sample_rate, noise.pts = 44100, 1764 * number
            clip.mux(sound.encode(noise))
        clip.mux([*frames.encode(), *sound.encode()])
    return path


@pytest.mark.parametrize(
    ("suffix", "codec", "sound_codec"),
    [
        ("wmv", "wmv2", "wmav2"),
        ("mkv", "mpeg4", "mp2"),
        ("avi", "mpeg4", "mp2"),
        ("flv", "flv", "aac"),
        ("mp4", "mpeg4", "aac"),
        ("mpg", "mpeg2video", "mp2"),
    ],
)
def test_sound_may_outlast_the_frames(tmp_path, suffix, codec, sound_codec):
    path = with_longer_sound(tmp_path / f"a.{suffix}", codec, sound_codec)
    video = Video(path).sampled(ImageSettings(size=1, max_frames=3, video_fps=2), 10**6, 60)
    assert video.clip.seconds == pytest.approx(2, abs=0.15)
    assert [level_of(frame) for frame in video.frames(10**6)] == pytest.approx([0, 96, 196], abs=12)
    if suffix in ("wmv", "mkv"):
        with pytest.raises(UsageError, match="breaks off"):
            Video(path.read_bytes()[: path.stat().st_size // 5]).stills()


def test_a_span_gives_what_a_clip_of_that_part_alone_would(tmp_path):
    whole = write_clip(tmp_path / "whole.mp4", range(0, 240, 3))
    part = Video(write_clip(tmp_path / "part.mp4", range(120, 180, 3))).sampled(EVERY_FRAME, 10**6, 3)
    cut = Video(whole, span=(4.0, 6.0)).sampled(EVERY_FRAME, 10**6, 3)
    assert (cut.clip.seconds, cut.clip.times) == (pytest.approx(part.clip.seconds), part.clip.times)
    assert list(map(level_of, cut.frames(10**6))) == pytest.approx(list(map(level_of, part.frames(10**6))), abs=2.5)
    for span, levels in (((7.5, 99), [225, 237]), ((4.02, 4.05), [120])):
        assert list(map(level_of, Video(whole, span=span).stills())) == pytest.approx(levels, abs=2.5)
    with pytest.raises(UsageError, match="nothing from 9 seconds on"):
        Video(whole, span=(9, 10)).stills()


def test_each_frame_is_reduced_as_it_is_decoded(tmp_path, backbones):
    seen, held = [], []

    def note(frame):
        seen.append(weakref.ref(frame))
        held.append(sum(each() is not None for each in seen))
        return frame

    video = Video(write_clip(tmp_path / "a.mp4", range(20)), change=note).sampled(EVERY_FRAME, 10**6, 60)
    assert len(DocumentEncoder(backbones.compose()[1], EncodingSettings()).pixels(video)) == 20
    # The first, which gives the shape, the one before and the new one.
    assert max(held) <= 3
