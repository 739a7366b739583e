"""Tune the `kalman` baseline on the tracker's training episodes, for the fewest unsharp frames."""

import argparse
from pathlib import Path

import torch

from pdaf_models.observation import INDEX, SHARP_UNITS
from pdaf_models.tracking.motion_filter import INITIAL_SPEED, INITIAL_VARIANCE, update_kalman
from pdaf_models.tuning import KalmanTuning
from pdaf_offline.training.batched_camera import DeviceDataset, Sampler
from pdaf_offline.training.data.cache import DatasetCache, render_tracker_scene
from pdaf_offline.training.data.contrast_noise import ContrastNoise
from pdaf_offline.training.data.observation_dataset import ObservationDataset
from pdaf_offline.training.recipes import SCENE_COUNTS
from pdaf_offline.training.tracker.episodes import TrackerEpisodes

EPISODE_COUNT, FRAME_COUNT = 1000, 60


def compute_unsharp_fraction(tuning, dataset, noise):
    """Return the fraction of frames with a moving subject whose lens target is not sharp."""
    torch.manual_seed(0)
    sampler = Sampler(EPISODE_COUNT, 1, dataset.device)
    episodes = TrackerEpisodes(dataset, noise, sampler, FRAME_COUNT)
    state, errors = [episodes.lens.position, 0.0, INITIAL_VARIANCE, 0.0, INITIAL_SPEED**2], []
    for frame in range(FRAME_COUNT):
        features, _, lens = episodes.observe(frame)
        defocus, error = features[:, INDEX["move"]], features[:, INDEX["error"]]
        state = update_kalman(tuning, state, episodes.interval_s, lens, defocus, error)
        target = state[0] + state[1] * episodes.horizon_s
        episodes.lens.move(target)
        errors.append(target - episodes.future_focus[frame])
    is_moving = episodes.focus != episodes.previous_focus
    return float((torch.stack(errors)[is_moving].abs() > SHARP_UNITS).float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/work"))
    cache = DatasetCache(parser.parse_args().work)
    cache.directory.mkdir(parents=True, exist_ok=True)
    scenes = cache.load_scenes("tracker", render_tracker_scene, SCENE_COUNTS["tracker"])
    dataset = DeviceDataset(ObservationDataset.concatenate(scenes), torch.device("cpu"))
    noise, best = ContrastNoise(dataset.contrasts), KalmanTuning()
    best_fraction = compute_unsharp_fraction(best, dataset, noise)
    for factor in 3.0, 2.0, 1.4, 1.2:
        for name in KalmanTuning.model_fields:
            for step in factor, 1 / factor:
                candidate = best.model_copy(update={name: getattr(best, name) * step})
                fraction = compute_unsharp_fraction(candidate, dataset, noise)
                if fraction < best_fraction:
                    best, best_fraction = candidate, fraction
        print(f"{best_fraction:.2%} unsharp: {best}")


if __name__ == "__main__":
    main()
