"""The cameras of a capture: the board's, or a rendered one on the simulated stage."""

from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from pdaf_hw.devices import Camera, Frame, Lens, Resource
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.sensor.bayer import bin_linear, estimate_white_balance, read_bayer
from pdaf_hw.sensor.raw_buffer import RawFrame
from pdaf_hw.sim.devices.grbl_stage import TRAVEL_MM, SimStage
from pdaf_hw.window import FULL_FRAME
from pdaf_offline.lightfield.acquisition.capture import CaptureJournal, CapturePlan
from pdaf_offline.lightfield.light_field import Array
from pdaf_offline.lightfield.sim.renderer import LayeredScene
from pdaf_offline.lightfield.sim.scenes import make_room_scene

GAMMA = 2.2
MAX_STALE_FRAMES = 30
SIM_SIZE = (400, 300)
SIM_FOCAL_PX = 420.0
SIM_SPEED = 50.0
SIM_ROTATION_DEGREES = (-0.8, 1.2, 2.0)
"""Pitch, yaw and roll of the simulated camera on its carriage."""
SIM_JITTER_PX = 0.04


class BoardCamera:
    """Images from the board's camera, with the lens held at `lens_code`.

    Raw frames give colour, with one pixel for each Bayer cell and the white balance of the first
    image. Other frames give grey.
    """

    def __init__(self, camera: Camera, lens: Lens, lens_code: int):
        self._camera, self._lens = camera, lens
        self._white_balance: tuple[float, float, float] | None = None
        lens.move(lens_code)

    def capture_image(self) -> Array:
        """Return a gamma-encoded uint16 [y, x, channel] whose exposure began after this call.

        Raises `DeviceError` if the lens has lost its position or no such frame arrives.
        """
        self._lens.check()
        request_ns = self._camera.get_time_ns()
        for frame_count in range(MAX_STALE_FRAMES):
            with self._camera.capture() as frame:
                if frame.exposure_ns is None:
                    is_fresh = frame_count > self._camera.module.frame_delay
                else:
                    is_fresh = frame.timestamp_ns - frame.exposure_ns >= request_ns
                if is_fresh:
                    encoded = self._read_linear_image(frame) ** (1 / GAMMA)
                    return np.asarray(encoded * 65535 + 0.5, np.uint16)
        raise DeviceError(f"{MAX_STALE_FRAMES} frames were all exposed before the stage stopped")

    def _read_linear_image(self, frame: Frame) -> Array:
        module = self._camera.module
        if isinstance(frame, RawFrame):
            mosaic = read_bayer(frame)
            self._white_balance = self._white_balance or estimate_white_balance(mosaic)
            return bin_linear(mosaic, self._white_balance).clip(0, 1)
        if (pixels := frame.read_image(FULL_FRAME)) is None:
            raise InputError(f"{module.name} provides no image to capture")
        return np.interp(pixels, (module.black_level, module.white_level), (0, 1))[..., None]


class RenderedCamera:
    """Renders `scene` from the carriage's true position. The stage's Y axis points up."""

    def __init__(
        self,
        scene: LayeredScene,
        stage: SimStage,
        seed: int = 0,
        rotation_degrees: tuple[float, float, float] = SIM_ROTATION_DEGREES,
        centre_mm: tuple[float, float] = (0, 0),
    ):
        if scene.geometry is None:
            raise InputError("a scene needs its geometry to be rendered from a stage")
        self._scene, self._stage, self._rng = scene, stage, np.random.default_rng(seed)
        self._centre_mm, self._baseline_mm = centre_mm, 1000 * scene.geometry.baseline_m
        focal_px, middle = scene.geometry.focal_px, torch.tensor([scene.width, scene.height]) / 2
        rotation = Rotation.from_euler("xyz", rotation_degrees, degrees=True).as_matrix()
        rays = torch.nn.functional.pad(scene.make_pixel_centres() - middle, (0, 1), value=focal_px)
        rays = rays @ torch.tensor(rotation.T, dtype=torch.float32)
        self._rays = rays[..., :2] * (focal_px / rays[..., 2:]) + middle

    def capture_image(self) -> Array:
        x, y = (self._stage.carriage_mm - self._centre_mm) / self._baseline_mm
        jitter_px = torch.from_numpy(self._rng.normal(0, SIM_JITTER_PX, 2)).float()
        view = self._scene.render_view((x, -y), self._rng, self._rays + jitter_px)
        return view.permute(1, 2, 0).numpy()


class SimulatedRig(Resource):
    """A simulated stage and camera facing a room. The carriage starts at `journal`'s target."""

    def __init__(self, plan: CapturePlan, journal: CaptureJournal | None = None):
        seed = plan.sim_seed or 0
        self._scene, self._geometry = make_room_scene(*SIM_SIZE, plan.geometry, seed), plan.geometry
        x_mm, y_mm = np.subtract(plan.centre_mm, TRAVEL_MM) if plan.centre_mm else (0, 0)
        target_x_mm, target_y_mm = journal.heading_mm if journal else (0, 0)
        self.stage = SimStage(
            (x_mm + target_x_mm, y_mm + target_y_mm), SIM_SPEED, homing=bool(plan.centre_mm)
        )
        self.camera = RenderedCamera(self._scene, self.stage, seed, centre_mm=(x_mm, y_mm))

    def get_ground_truth(self) -> list[dict[str, Any]]:
        """Return each object's label, distance and box. The boxes ignore the camera's rotation."""
        return [
            {
                "label": layer.label,
                "box": layer.box,
                "distance_m": round(float(self._geometry.metres(float(layer.disparity))), 4),
            }
            for layer in self._scene.objects
        ]

    def close(self) -> None:
        self.stage.close()
