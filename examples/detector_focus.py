"""Keep the nearest detected QR code in focus. Requires OpenCV.

To follow other subjects, replace `detect_boxes` with any detector.
"""

import argparse

import cv2
from libcamera import controls
from picamera2 import Picamera2

import pdaf

WIDTH, HEIGHT = 640, 360
MAX_WINDOW_COUNT = 10
DETECTOR = cv2.QRCodeDetector()


def detect_boxes(grey):
    """Return the (x, y, width, height) of each subject, in pixels of `grey`."""
    is_found, corners = DETECTOR.detectMulti(grey)
    return [cv2.boundingRect(points) for points in corners] if is_found else []


def convert_to_af_window(box, scaler_crop):
    """Convert `box` to libcamera's coordinates, which are those of `ScalerCrop`."""
    crop_x, crop_y, crop_width, crop_height = scaler_crop
    scale_x, scale_y = crop_width / WIDTH, crop_height / HEIGHT
    x, y, width, height = box
    return crop_x + x * scale_x, crop_y + y * scale_y, width * scale_x, height * scale_y


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--frames", type=int, default=900)
arguments = parser.parse_args()

with Picamera2() as picam2:
    autofocus = pdaf.Picamera2Autofocus(picam2)
    picam2.start(picam2.create_video_configuration(lores={"size": (WIDTH, HEIGHT)}))
    for _ in range(arguments.frames):
        (lores,), metadata = picam2.capture_arrays(["lores"])
        boxes = detect_boxes(lores[:HEIGHT, :WIDTH])[:MAX_WINDOW_COUNT]
        # A blurred subject may go undetected for a few frames, so the last windows are kept.
        if boxes:
            windows = [convert_to_af_window(box, metadata["ScalerCrop"]) for box in boxes]
            metering = {"AfMetering": controls.AfMeteringEnum.Windows, "AfWindows": windows}
            autofocus.set_controls(metering | {"AfPriority": "nearest"})
        is_focused = metadata["AfState"] == controls.AfStateEnum.Focused
        state = "focused" if is_focused else "not focused"
        print(f"{len(boxes)} codes, {state}, {metadata['LensPosition']:.2f} dioptres")
