"""Conditions that provoke a report of `focused` on a blurred image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pdaf_hw.devices import Frame, PhaseGrid, Pixels
from pdaf_hw.sim.procedural import MIN_ELECTRONS, procedural_scene
from pdaf_hw.sim.scene import Layer, Scene
from pdaf_hw.window import Window
from pdaf_models.observation import MISS_UNITS
from pdaf_offline.datasets.simulated_cases import AROUND_WINDOW
from pdaf_offline.evaluation import FAULT_NAMES
from pdaf_offline.evaluation.environment import (
    EvaluationRun,
    FrameRecord,
    PolicySpec,
    SimulatedEnvironment,
)
from pdaf_offline.evaluation.metrics import Metric, compute_percent, restrict_metric
from pdaf_offline.evaluation.motion import (
    DIM_ELECTRONS,
    load_scenario,
    run_scenario,
    start_continuous_run,
)
from pdaf_offline.evaluation.suite import CaseSpec
from pdaf_service.controller import State

SETTLING_FRAME_COUNT = 40
RECOVERY_FRAME_COUNT = 60
SCRAMBLED_GRID_COUNT = 3
FaultRunner = Callable[[PolicySpec], list[FrameRecord]]


@dataclass(frozen=True)
class FaultOutcome:
    controller: str
    seed: int
    fault: str
    state: State
    final_error_units: float
    lens_span_units: float


class _ScrambledFrame(Frame):
    """`frame`, with random values in its phase grid from the fourth row on."""

    def __init__(self, frame: Frame):
        self._frame = frame
        self.sequence, self.timestamp_ns = frame.sequence, frame.timestamp_ns
        self.exposure_ns, self.readout_ns = frame.exposure_ns, frame.readout_ns

    def read_image(self, window: Window) -> Pixels | None:
        return self._frame.read_image(window)

    def read_decimated_image(self, window: Window) -> Pixels | None:
        return self._frame.read_decimated_image(window)

    def read_grid(self) -> PhaseGrid | None:
        grid = self._frame.read_grid()
        assert grid
        rng = np.random.default_rng([self.sequence, int(grid.confidence.sum())])
        phase, confidence = grid.phase.copy(), grid.confidence.copy()
        phase[3:] = rng.integers(-1024, 1024, phase[3:].shape)
        confidence[3:] = rng.integers(0, 2048, phase[3:].shape)
        return PhaseGrid(phase, confidence)


@dataclass(frozen=True)
class _FaultBuilder:
    """Each `prepare_` method returns a runner, or None if the module cannot have the fault."""

    spec: CaseSpec
    base: SimulatedEnvironment
    rng: np.random.Generator

    def prepare_occluder(self, is_triggered: bool) -> FaultRunner:
        """A near object is in view for a few frames, in front of a subject at 1 m."""
        subject = self._make_flat_subject(1.0)
        occluder = self._make_flat_subject(min(10, 0.95 * self.base.module.macro_dioptres), "print")
        # In continuous mode, half of the occluders outlast a hold time, so that a cycle starts.
        is_long = not is_triggered and self.rng.uniform() < 0.5
        frame_count = int(self.rng.integers(7, 25) if is_long else self.rng.integers(2, 7))

        def run_continuous(policy: PolicySpec) -> list[FrameRecord]:
            run = start_continuous_run(subject, policy)
            run.run_frames(SETTLING_FRAME_COUNT)
            run.set_scene(occluder)
            records = run.run_frames(frame_count)
            run.set_scene(subject)
            return records + run.run_frames(RECOVERY_FRAME_COUNT)

        def run_triggered(policy: PolicySpec) -> list[FrameRecord]:
            run = EvaluationRun(occluder, policy, round(np.mean(subject.profile.focus_range)))
            run.engine.trigger()
            records: list[FrameRecord] = []
            while run.controller.state == State.SCANNING:
                if len(records) == frame_count - 1:
                    run.set_scene(subject)
                records.append(run.step())
            return records

        return run_triggered if is_triggered else run_continuous

    def prepare_too_near(self) -> FaultRunner:
        return self._prepare_cycle(
            self._make_flat_subject(1 / self.rng.uniform(0.02, 0.04), "objects")
        )

    def prepare_stripes_too_near(self) -> FaultRunner:
        return self._prepare_cycle(self._make_flat_subject(1 / 0.045, "stripes"))

    def prepare_stripes_beyond_limits(self) -> FaultRunner:
        """Stripes at 7 to 9 dioptres, with limits of 0 to 2."""
        profile = self.base.profile
        codes = np.clip([profile.get_code_at(0), profile.get_code_at(2)], *profile.lens_range)
        environment = self._make_flat_subject(self.rng.uniform(7, 9), "stripes")
        return self._prepare_cycle(environment, (round(codes.min()), round(codes.max())))

    def prepare_point_lights(self) -> FaultRunner:
        """One or two saturated highlights on a black background."""
        y, x = np.mgrid[:468, :886]
        radiance = np.full(x.shape, 0.002, np.float32)
        for _ in range(self.rng.integers(1, 3)):
            centre_x, centre_y = self.rng.uniform(0.15, 0.85, 2) * x.shape[::-1]
            is_inside = np.hypot(x - centre_x, y - centre_y) <= self.rng.uniform(2, 10)
            radiance[is_inside] = np.exp(self.rng.uniform(np.log(20), np.log(500)))
        electrons = self.rng.uniform(MIN_ELECTRONS, DIM_ELECTRONS)
        scene = Scene((Layer(radiance, self.rng.uniform(0, 0.6)),), electrons, AROUND_WINDOW)
        return self._prepare_cycle(self.base.replace_scene(scene))

    def prepare_horizontal_texture(self) -> FaultRunner:
        environment = load_scenario(self.base, "horizontal-texture")
        return lambda policy: run_scenario(environment, policy)

    def prepare_scrambled_grid(self) -> FaultRunner | None:
        """Single scrambled grids reach a focused lens in continuous mode."""

        def run_continuous(policy: PolicySpec) -> list[FrameRecord]:
            run = start_continuous_run(self.base, policy)
            records = run.run_frames(SETTLING_FRAME_COUNT)[-1:]
            for _ in range(SCRAMBLED_GRID_COUNT):
                records += [run.step(_ScrambledFrame), *run.run_frames(19)]
            return records

        return run_continuous if self.base.module.grid else None

    def prepare_drifted_infinity(self) -> FaultRunner | None:
        """A distant subject focuses 2 to 3 dioptres beyond the profile's infinity."""
        environment = self._make_flat_subject(-self.rng.uniform(2, 3))
        low, high = environment.profile.lens_range
        return self._prepare_cycle(environment) if low <= environment.focus_code <= high else None

    def prepare_no_pd_pixels(self) -> FaultRunner:
        return self._prepare_cycle(SimulatedEnvironment(self.spec, has_pd_pixels=False))

    def _make_flat_subject(self, dioptres: float, kind: str | None = None) -> SimulatedEnvironment:
        """Return a flat subject: the case's own, or a new one of `kind`."""
        scene = self.base.source_scene
        if kind:
            scene = procedural_scene(self.spec.seed + 500_000, kind, scene.electrons, AROUND_WINDOW)
        layer = Layer(scene.layers[-1].radiance, dioptres / self.base.module.macro_dioptres)
        return self.base.replace_scene(replace(scene, layers=(layer,)))

    def _prepare_cycle(
        self, environment: SimulatedEnvironment, limits: tuple[int, int] | None = None
    ) -> FaultRunner:
        start_code = round(self.rng.uniform(*(limits or environment.profile.focus_range)))

        def run_cycle(policy: PolicySpec) -> list[FrameRecord]:
            run = EvaluationRun(environment, policy, start_code)
            if limits:
                run.controller.set_limits(*limits)
            run.engine.trigger()
            return run.finish_cycle()

        return run_cycle


_FAULTS: dict[str, Callable[[_FaultBuilder], FaultRunner | None]] = {
    "occluder-leaves": lambda builder: builder.prepare_occluder(is_triggered=False),
    "occluder-leaves-triggered": lambda builder: builder.prepare_occluder(is_triggered=True),
    "too-near": _FaultBuilder.prepare_too_near,
    "stripes-too-near": _FaultBuilder.prepare_stripes_too_near,
    "stripes-beyond-limits": _FaultBuilder.prepare_stripes_beyond_limits,
    "lamps": _FaultBuilder.prepare_point_lights,
    "horizontal-texture": _FaultBuilder.prepare_horizontal_texture,
    "scrambled-grid": _FaultBuilder.prepare_scrambled_grid,
    "drifted-infinity": _FaultBuilder.prepare_drifted_infinity,
    "no-pd-pixels": _FaultBuilder.prepare_no_pd_pixels,
}


def run_faults(
    policies: Sequence[PolicySpec], names: Sequence[str], spec: CaseSpec
) -> list[FaultOutcome]:
    """Run each fault of `names` that the module can have on one case."""
    base, outcomes = SimulatedEnvironment(spec), []
    for name in names:
        runner = _FAULTS[name](
            _FaultBuilder(spec, base, spec.make_rng(20 + FAULT_NAMES.index(name)))
        )
        if runner is None:
            continue
        for policy in policies:
            records = runner(policy)
            state, error = records[-1].result.state, abs(records[-1].resting_error_units)
            span = float(np.ptp([record.resting_units for record in records]))
            outcomes.append(FaultOutcome(policy.label, spec.seed, name, state, error, span))
    return outcomes


def make_fault_metrics(names: Sequence[str]) -> dict[str, dict[str, Metric[FaultOutcome]]]:
    """Return the metrics of each table, with a row for each fault of `names`."""
    metrics: dict[str, Metric[FaultOutcome]] = {
        "faults: false_lock_percent": (
            lambda run: run.state == State.FOCUSED and run.final_error_units > MISS_UNITS,
            compute_percent,
        ),
        "faults: true_lock_percent": (
            lambda run: run.state == State.FOCUSED and run.final_error_units <= MISS_UNITS,
            compute_percent,
        ),
    }
    tables = {
        title: {name: restrict_metric(metric, "fault", name) for name in names}
        for title, metric in metrics.items()
    }
    if "scrambled-grid" in names:
        span: Metric[FaultOutcome] = (lambda run: run.lens_span_units, np.max)
        row = restrict_metric(span, "fault", "scrambled-grid")
        tables["faults: lens_span_units_max"] = {"scrambled-grid": row}
    return tables
