import os
import time

import numpy as np
import pytest

from pdaf_hw.drivers.grbl_stage import GrblStage
from pdaf_hw.errors import DeviceError
from pdaf_hw.sim.devices.grbl_stage import BACKLASH_MM, RING_MM, TRAVEL_MM, SimStage

TOLERANCE_MM = BACKLASH_MM / 2 + RING_MM


def test_a_move_returns_only_once_the_carriage_has_arrived():
    with SimStage() as sim, GrblStage(sim.port, feed_mm_per_min=1200) as stage:
        stage.move_to(5, -3)
        assert sim.carriage_mm == pytest.approx([5, -3], abs=TOLERANCE_MM)


def test_positions_count_from_where_the_stage_was_opened():
    with SimStage((40, 10), speed=100) as sim:
        for expected in ([42, 11], [44, 12]):
            with GrblStage(sim.port) as stage:
                stage.move_to(-5, -5)
                stage.move_to(2, 1)
            time.sleep(0.01)
            assert sim.carriage_mm == pytest.approx(np.subtract(expected, BACKLASH_MM / 2))


def test_a_locked_stage_is_refused_until_it_is_homed():
    with SimStage(speed=200, homing=True) as sim:
        with pytest.raises(DeviceError, match="state Alarm; home it"):
            GrblStage(sim.port)
        with GrblStage(sim.port, home=True) as stage:
            stage.move_to(10, 20)
        assert sim.carriage_mm == pytest.approx([10 - TRAVEL_MM, 20 - TRAVEL_MM], abs=TOLERANCE_MM)


def test_homing_without_switches_names_the_setting():
    with SimStage() as sim, pytest.raises(DeviceError, match=r"homing is not enabled \(\$22\)"):
        GrblStage(sim.port, home=True)


def test_a_soft_limit_stops_the_move_with_an_error():
    with SimStage() as sim, GrblStage(sim.port) as stage:
        with pytest.raises(DeviceError, match="leave its travel"):
            stage.move_to(2 * TRAVEL_MM, 0)
        assert stage.position_mm == (0, 0)


def test_a_restart_of_the_controller_is_detected():
    with SimStage(speed=100) as sim, GrblStage(sim.port) as stage:
        sim.reset()
        with pytest.raises(DeviceError, match="restarted"):
            stage.move_to(1, 0)


def test_an_unplugged_stage_is_a_device_error():
    with SimStage() as sim, GrblStage(sim.port) as stage:
        sim.close()
        with pytest.raises(DeviceError, match="disconnected"):
            stage.move_to(1, 0)


def test_a_silent_port_is_rejected():
    master_fd, slave_fd = os.openpty()
    try:
        with pytest.raises(DeviceError, match="no GRBL controller answers"):
            GrblStage(os.ttyname(slave_fd), timeout_s=0.3)
    finally:
        os.close(master_fd)
        os.close(slave_fd)
