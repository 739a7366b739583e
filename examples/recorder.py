"""Record H.264 video with continuous autofocus."""

import argparse

from picamera2 import Picamera2
from picamera2.encoders import H264Encoder
from picamera2.outputs import PyavOutput

import pdaf

FPS = 30  # picamera2's default for video

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", help="the video file, such as video.mp4")
parser.add_argument("--seconds", type=float, default=10)
arguments = parser.parse_args()

with Picamera2() as picam2:
    autofocus = pdaf.Picamera2Autofocus(picam2)
    picam2.configure(picam2.create_video_configuration({"size": (1280, 720), "format": "YUV420"}))
    picam2.start_recording(H264Encoder(), PyavOutput(arguments.output))
    for _ in range(round(arguments.seconds * FPS)):
        metadata = picam2.capture_metadata()
        print(f"AfState {metadata['AfState']}, {metadata['LensPosition']:5.2f} dioptres", end="\r")
    picam2.stop_recording()
    print(f"\nwrote {arguments.output}, focusing by {autofocus.get_status().source}")
