"""Windows between the sensor's readout and the user's image, which is the readout rotated."""

from pdaf_hw.window import Window


def rotate_window(window: Window, clockwise_degrees: int) -> Window:
    """Return where `window` lies once its image is rotated by a multiple of 90 degrees."""
    for _ in range(clockwise_degrees // 90 % 4):
        window = Window(
            max(1 - window.y - window.height, 0.0), window.x, window.height, window.width
        )
    return window
