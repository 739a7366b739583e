import click
import pytest

from pdaf_hw.serial_lens import SerialLens
from pdaf_service.cli.options.hardware import add_hardware_options


@click.command()
@add_hardware_options
def echo_hardware(hardware):
    return hardware


def parse_options(*arguments):
    return echo_hardware.main(list(map(str, arguments)), standalone_mode=False)


@pytest.mark.parametrize(("target", "key"), [("v4l-subdev3", "device"), ("ttyACM0", "port")])
def test_the_lens_backend_follows_the_resolved_path(tmp_path, target, key):
    (tmp_path / "my lens").symlink_to(tmp_path / target)
    lens = parse_options("--lens", tmp_path / "my lens").lens
    assert lens.model_dump(exclude_unset=True) == {key: str(tmp_path / "my lens")}


def test_names_and_modes_are_case_insensitive():
    hardware = parse_options("--module", "IMX708", "--camera", "V4L2", "--mode", "1536X864")
    assert (hardware.camera.backend, hardware.resolve_module().sensor) == ("v4l2", (1536, 864))


def test_the_simulator_is_the_papers_camera_behind_the_serial_bridge():
    with parse_options("--sim").open() as (camera, lens):
        assert camera.module.name == "chan2019"
        assert isinstance(lens, SerialLens)


def test_the_simulator_takes_the_frame_rate_and_exposure():
    with parse_options("--sim", "--fps", 60, "--exposure-ms", 5, "--gain", 2).open() as (camera, _):
        frame = camera.capture()
    assert (camera.period_ns, frame.exposure_ns, frame.analogue_gain) == (16_666_667, 5e6, 2)


def test_the_seed_selects_the_module_instance():
    first, again, other = (parse_options("--sim", "--seed", s).make_instance() for s in (1, 1, 2))
    assert first == again
    assert first.infinity_code != other.infinity_code
