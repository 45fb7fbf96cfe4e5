"""What a few frames of a long clip cost."""

import time
from pathlib import Path

import av
import numpy as np

from benchmarks.shared import Setting
from m4.models.vision.backend import ImageSettings
from m4.processing.video import each_frame, sample_clip


def write_clips(setting: Setting) -> dict:
    """A minute of drifting texture in H.264, with a key frame every ten seconds, and the same ten times over."""
    texture = np.random.default_rng(0).integers(256, size=(45, 80, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(str(setting.scratch / "1.mp4"), "w") as clip:
        stream = clip.add_stream(
            "libx264", 25, {"preset": "veryfast", "x264-params": "scenecut=0"}, width=640, height=360
        )
        for number in range(1500):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(texture, number, 1))))
        clip.mux(stream.encode())
    with av.open(str(setting.scratch / "10.mp4"), "w") as long:
        for minute in range(10):
            with av.open(str(setting.scratch / "1.mp4")) as short:
                copy = long.streams.video[0] if minute else long.add_stream_from_template(short.streams.video[0])
                shift = minute * short.streams.video[0].duration
                for packet in (packet for packet in short.demux() if packet.dts is not None):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, copy
                    long.mux(packet)
    return {}


def frames(setting: Setting, minutes: int) -> dict:
    path, seconds, before = setting.scratch / f"{minutes}.mp4", [], _resident("VmRSS")
    # Forgets the peak of the imports.
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(5):
        started = time.perf_counter()
        clip = sample_clip(path, ImageSettings(size=224, max_frames=8))
        assert len(list(each_frame(path, clip))) == 8 and round(clip.seconds) == 60 * minutes
        seconds.append(time.perf_counter() - started)
    return {"seconds": sorted(seconds)[2], "mib": _resident("VmHWM") - before}


def _resident(key: str) -> float:
    return next(
        int(line.split()[1]) / 1024
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith(key)
    )
