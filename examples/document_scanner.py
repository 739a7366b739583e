"""Focus on a page and save a full-size JPEG, each time that Enter is pressed."""

import argparse
import itertools
import sys
from pathlib import Path

from libcamera import controls
from picamera2 import Picamera2

import pdaf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path, help="receives page-001.jpg, page-002.jpg, ...")
arguments = parser.parse_args()
arguments.directory.mkdir(parents=True, exist_ok=True)
paths = (arguments.directory / f"page-{index:03}.jpg" for index in itertools.count(1))

with Picamera2() as picam2:
    autofocus = pdaf.Picamera2Autofocus(picam2)
    autofocus.set_controls(
        {"AfMode": controls.AfModeEnum.Auto, "AfRange": controls.AfRangeEnum.Full}
    )
    still_config = picam2.create_still_configuration()
    picam2.start(picam2.create_preview_configuration({"size": (640, 360)}))
    print("Press Enter for each page, and Ctrl-D to finish.")
    for _ in sys.stdin:
        if not autofocus.autofocus_cycle():
            print("focusing failed; check the lighting and the distance")
            continue
        path = next(path for path in paths if not path.exists())
        metadata = picam2.switch_mode_and_capture_file(still_config, path)
        print(f"wrote {path} at {metadata['LensPosition']:.2f} dioptres")
