"""The camera and lens back ends by name. Each is imported only when it is selected."""

CAMERA_BACKENDS = {
    "v4l2": "pdaf_hw.drivers.v4l2.camera:V4l2Camera",
    "picamera2": "pdaf_hw.drivers.picamera2.camera:Picamera2Camera",
}
"""Each class has the constructor `(module, settings)` and `find_sensor_name(device)`."""

LENS_BACKENDS = {
    "v4l2": "pdaf_hw.drivers.v4l2.lens:V4l2Lens",
    "serial": "pdaf_hw.serial_lens:SerialLens",
}
"""Each class has `from_settings(settings, camera_node, module)`."""
