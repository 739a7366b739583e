"""Light fields: load or capture one, refocus it, and find depth and objects in it.

field = load_light_field("scene")
stack = focal_stack(field, [-1, 0, 1])
depth = estimate_depth(field)
objects = locate_objects(field, OnnxDetector(fetch_default_detector()))

Each name is imported on first use, so depth and refocusing need neither OpenCV nor onnxruntime.
"""

from importlib import import_module
from typing import Any

_MODULE_OF_NAME = {
    "Box": "light_field",
    "Capture": "acquisition.capture",
    "CapturePlan": "acquisition.capture",
    "DepthMap": "depth.stereo",
    "Detection": "objects.detection",
    "Geometry": "light_field",
    "LightField": "light_field",
    "LocatedObject": "objects.localisation",
    "OnnxDetector": "objects.onnx_detector",
    "estimate_depth": "depth.stereo",
    "fetch_default_detector": "objects.detr",
    "find_disparity_range": "depth.disparity_range",
    "focal_stack": "refocus.focal_stack",
    "load_light_field": "storage.loader",
    "locate_objects": "objects.localisation",
    "write_sweep": "storage.sweep_export",
}
__all__ = list(_MODULE_OF_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF_NAME[name]}"), name)
