"""Clips whose frames can be told apart by their brightness."""

from fractions import Fraction

import av
import numpy as np


def write_clip(path, levels, times=None, rotation=0, codec="libx264", size=(32, 16)):
    """Ten frames a second, unless `times` says otherwise. A frame's left edge is white."""
    with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as clip:
        stream = clip.add_stream(codec, rate=10, width=size[0], height=size[1])
        stream.codec_context.gop_size = 12
        if rotation:
            stream.set_display_rotation(rotation)
        for number, level in enumerate(levels):
            pixels = np.full((size[1], size[0], 3), level, np.uint8)
            pixels[:, :4] = 255
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = round(10 * times[number]) if times else number, Fraction(1, 10)
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode())
    return path


def level_of(frame):
    return frame.getpixel((frame.width * 2 // 3, frame.height // 2))[1]
