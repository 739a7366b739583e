"""The behaviour required of every camera and lens. Subclass these and supply the fixture."""

import numpy as np
import pytest

from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.window import DEFAULT_WINDOW, FULL_FRAME


class CameraContract:
    def test_frames_advance_in_sequence_and_time(self, camera):
        stamps = []
        for _ in range(3):
            with camera.capture() as frame:
                stamps.append((frame.sequence, frame.timestamp_ns))
        assert (np.diff(stamps, axis=0) > 0).all()

    def test_exposure_and_readout_times_are_given_together_and_are_plausible(self, camera):
        with camera.capture() as frame:
            times_ns = frame.exposure_ns, frame.readout_ns
        assert times_ns == (None, None) or all(0 < time_ns < 10**9 for time_ns in times_ns)

    def test_a_frame_carries_what_its_module_describes(self, camera):
        module = camera.module
        with camera.capture() as frame:
            planes, grid = frame.read_planes(DEFAULT_WINDOW), frame.read_grid()
        assert (planes is None, grid is None) == (module.layout is None, module.grid is None)
        if module.layout:
            rows, columns = module.layout.get_tile_slices(DEFAULT_WINDOW)
            size = rows.stop - rows.start, columns.stop - columns.start
            assert planes.shape == (2, module.layout.pairs, *size)
            assert planes.dtype == np.uint16
            assert module.black_level < planes.max() <= module.white_level
        if module.grid:
            assert grid.phase.shape == grid.confidence.shape == module.grid[::-1]
            assert grid.confidence.max() > 0

    def test_the_image_is_in_the_modules_digital_numbers(self, camera):
        with camera.capture() as frame:
            full, part = frame.read_image(FULL_FRAME), frame.read_image(DEFAULT_WINDOW)
        assert full.dtype == np.uint16
        assert camera.module.black_level < full.max() <= camera.module.white_level
        assert 0 < part.size < full.size

    def test_pixels_that_were_read_outlive_their_frame(self, camera):
        with camera.capture() as frame:
            image = frame.read_image(DEFAULT_WINDOW)
        expected = image.copy()
        for _ in range(8):
            with camera.capture() as later:
                later.read_image(DEFAULT_WINDOW)
        np.testing.assert_array_equal(image, expected)

    def test_a_closed_frame_cannot_be_read_and_can_be_closed_again(self, camera):
        frame = camera.capture()
        frame.close()
        frame.close()
        with pytest.raises(RuntimeError, match="closed"):
            frame.read_image(DEFAULT_WINDOW)

    def test_buffers_never_run_out(self, camera):
        sequences = set()
        for _ in range(20):
            with camera.capture() as frame:
                sequences.add(frame.sequence)
        assert len(sequences) == 20

    def test_a_closed_camera_refuses_to_capture_even_with_a_frame_still_open(self, camera):
        frame = camera.capture()
        camera.close()
        camera.close()
        frame.close()
        with pytest.raises(DeviceError):
            camera.capture()


class LensContract:
    def test_it_reaches_both_ends_and_reports_where_it_is(self, lens):
        for code in (*lens.code_range, sum(lens.code_range) // 2):
            lens.move(code)
            lens.check()
            assert lens.position == code

    def test_a_code_out_of_range_is_refused_and_nothing_moves(self, lens):
        low, high = lens.code_range
        lens.move(low + 1)
        for code in (low - 1, high + 1):
            with pytest.raises(InputError, match="outside the range"):
                lens.move(code)
        lens.check()
        assert lens.position == low + 1

    def test_it_can_be_closed_twice(self, lens):
        lens.move(lens.code_range[1])
        lens.close()
        lens.close()
        assert lens.position == lens.code_range[1]
