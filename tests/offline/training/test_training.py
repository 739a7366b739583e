import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from support.sweeps import make_small_module, write_sweep

from pdaf_models.contrast.metric import measure_contrast
from pdaf_models.observation import ENERGIES
from pdaf_models.onnx_actor import OnnxActor
from pdaf_models.policies.actor import INPUTS, OUTPUTS
from pdaf_models.policies.step_and_settle import PaperPolicy
from pdaf_offline.datasets.simulated_cases import make_module_case
from pdaf_offline.training import checkpoint
from pdaf_offline.training.actor.contrast_encoder import ContrastEncoder
from pdaf_offline.training.actor.episodes import ActorEpisodes
from pdaf_offline.training.actor.network import ActorNetwork
from pdaf_offline.training.actor.trainer import (
    TUNING,
    ActorSettings,
    compute_estimation_loss,
    roll_out,
    train_actor,
)
from pdaf_offline.training.baselines.env import PaperEnv
from pdaf_offline.training.baselines.rdpg import PaperActor, RdpgSettings, train_paper
from pdaf_offline.training.batched_camera import DeviceDataset, Sampler
from pdaf_offline.training.data.contrast_noise import ContrastNoise
from pdaf_offline.training.data.observation_dataset import ObservationDataset
from pdaf_offline.training.data.rendering import ACTOR_SPEC, PAPER_SPEC, render_case
from pdaf_offline.training.export import export_actor
from pdaf_offline.training.muon import orthogonalise
from pdaf_offline.training.recipes import write_actor
from pdaf_offline.training.reward import compute_tolerance, compute_tolerant_reward
from pdaf_offline.training.tracker.episodes import TrackerEpisodes
from pdaf_offline.training.tracker.network import TrackerNetwork
from pdaf_offline.training.tracker.trainer import TrackerSettings, compute_losses, train_tracker

CPU = torch.device("cpu")
SMALL_RDPG = RdpgSettings(
    iterations=500, hidden=(16, 16), actor_learning_rate=2e-3, critic_learning_rate=5e-3,
    round_iterations=50, round_episodes=64, average_rate=0.1,
)  # fmt: skip


def render_dataset(spec):
    cases = (make_module_case(seed, make_small_module()) for seed in range(4))
    return ObservationDataset.concatenate([render_case(case, spec) for case in cases])


@pytest.fixture(scope="module")
def paper_dataset():
    return render_dataset(PAPER_SPEC)


@pytest.fixture(scope="module")
def actor_dataset():
    return render_dataset(ACTOR_SPEC)


def test_the_reward_is_equations_6_and_7():
    assert compute_tolerance(torch.tensor([0.0, -500.0])).tolist() == pytest.approx([41, 276])
    assert float(
        compute_tolerant_reward(torch.tensor(41 * 10**0.5), torch.tensor(0.0))
    ) == pytest.approx(-np.log(2) / 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_environment_follows_gymnasium(paper_dataset):
    check_env(PaperEnv(paper_dataset), skip_render_check=True)


def run_paper_episode(env, seed, act):
    observation, _ = env.reset(seed=seed)
    for _ in range(PaperPolicy.max_moves):
        observation, _, terminated, truncated, info = env.step(np.array([act(observation)]))
    assert (terminated, truncated) == (False, True)
    return info["error"]


def test_rdpg_learns_and_its_onnx_agrees_over_whole_episodes(paper_dataset, tmp_path):
    network, path = (
        train_paper(paper_dataset, SMALL_RDPG, tmp_path / "run.pt"),
        tmp_path / "paper.onnx",
    )
    ports = "paper", PaperPolicy.INPUTS, PaperPolicy.OUTPUTS
    export_actor(network, network.state_size, path, *ports, {})
    exported, env, errors = OnnxActor(path, *ports), PaperEnv(paper_dataset), []
    for seed in range(30):
        observations, moves, states = [], [], [None]

        def act(observation, observations=observations, moves=moves, states=states):
            observations.append(observation)
            action, states[0] = exported.step(observation, states[0])
            moves += action
            return moves[-1]

        errors.append(run_paper_episode(env, seed, act))
        whole_episode = network.compute_moves(torch.tensor(np.array(observations))[:, None])[
            0
        ].detach()
        assert moves == pytest.approx(whole_episode.flatten().tolist(), abs=0.01)
    unmoved = [run_paper_episode(env, seed, lambda _: 0.0) for seed in range(30)]
    assert np.median(errors) < np.median(unmoved) / 3


def test_an_interrupted_run_resumes_to_the_same_weights(paper_dataset, tmp_path, monkeypatch):
    settings = replace(SMALL_RDPG, iterations=30, round_iterations=8, round_episodes=8)
    monkeypatch.setattr(checkpoint, "INTERVAL_ITERATIONS", 10)
    uninterrupted = train_paper(paper_dataset, settings, tmp_path / "unbroken.pt")
    write = checkpoint.write_atomically

    def write_then_stop(path, content):
        write(path, content)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "write_atomically", write_then_stop)
        train_paper(paper_dataset, settings, tmp_path / "broken.pt")
    resumed = train_paper(paper_dataset, settings, tmp_path / "broken.pt")
    assert isinstance(resumed, PaperActor)
    assert all(map(torch.equal, uninterrupted.parameters(), resumed.parameters()))


def make_actor_episodes(dataset, count, seed):
    torch.manual_seed(seed)
    tensors = DeviceDataset(dataset, CPU)
    return ActorEpisodes(tensors, ContrastNoise(tensors.contrasts), Sampler(count, 1, CPU), TUNING)


def test_the_actor_learns_logs_its_losses_and_exports(actor_dataset, tmp_path):
    settings = ActorSettings(
        hidden=16, frames=6, batch=64, pretrain_iterations=80, reinforce_iterations=6
    )
    network = train_actor(actor_dataset, settings, tmp_path / "run.pt")

    def compute_loss(candidate):
        episodes = make_actor_episodes(actor_dataset, 500, 1)
        rollout = roll_out(candidate, episodes, 6, 0, True)
        return float(compute_estimation_loss(rollout, episodes.focus).detach())

    assert compute_loss(network) < compute_loss(ActorNetwork(16)) - 1
    log = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    assert [row["iteration"] for row in log] == [80, 86]
    assert {"estimation_loss", "policy_loss", "false_locks"} < log[-1].keys()

    write_actor(network, actor_dataset, tmp_path / "actor.onnx", {})
    assert b".py" not in (tmp_path / "actor.onnx").read_bytes()
    exported = OnnxActor(tmp_path / "actor.onnx", "actor", INPUTS, OUTPUTS)
    for seed in range(5):
        episode = make_actor_episodes(actor_dataset, 1, seed)
        episode.frames_until_contrast[:] = 2 * seed
        state, exported_state = torch.zeros(1, network.state_size), None
        for _ in range(20):
            observation = episode.observe()
            action, state = (part.detach() for part in network(observation, state))
            outputs, exported_state = exported.step(observation[0].tolist(), exported_state)
            assert outputs == pytest.approx(action[0].tolist(), abs=0.05)
            episode.move(action[:, 0])


def test_the_tracker_learns(actor_dataset, tmp_path):
    settings = TrackerSettings(hidden=16, frames=12, batch=64, iterations=50, learning_rate=0.02)

    def compute_loss(network):
        torch.manual_seed(1)
        sampler = Sampler(400, 1, CPU)
        tensors = DeviceDataset(actor_dataset, CPU)
        episodes = TrackerEpisodes(tensors, ContrastNoise(tensors.contrasts), sampler, 12)
        return float(compute_losses(network, episodes, sampler)["loss"].detach())

    trained = train_tracker(actor_dataset, settings, tmp_path / "run.pt")
    assert compute_loss(trained) < compute_loss(TrackerNetwork(16)) - 0.3
    assert sys.float_info.min / 2 > 0, "training left denormal numbers flushed"


def test_training_noise_on_contrast_is_no_less_than_that_of_real_images():
    rng = np.random.default_rng(0)
    walls = (measure_contrast(rng.normal(200, 20, (108, 216))) for _ in range(300))
    real = torch.tensor([wall.features for wall in walls])
    typical = real.mean(dim=0).expand_as(real)
    torch.manual_seed(0)
    noise = ContrastNoise(typical[:, None])
    synthetic = noise.apply(typical, torch.arange(300), torch.zeros(300), noise.sample_normals(300))
    ratios = (synthetic.std(dim=0) / real.std(dim=0))[: len(ENERGIES)]
    assert 0.9 < ratios.min() <= ratios.max() < 1.5


def test_the_encoder_gives_the_sharpest_position_and_the_vertex_of_the_last_three():
    encoder = ContrastEncoder()
    state = torch.zeros(1, encoder.state_size)
    for lens in (100.0, 260.0, 310.0, 311.0, 350.0):
        energy = float(np.exp(-(((lens - 290) / 80) ** 2)))
        contrast = torch.tensor([[energy] * len(ENERGIES) + [0, 80_000]])
        _, positions, state = encoder(torch.tensor([[lens]]), contrast, state)
    assert positions[0].tolist() == pytest.approx([310, 290, 290, 290, 290], abs=1)


def test_scenes_cached_by_another_version_are_refused(tmp_path):
    np.savez(tmp_path / "old.npz", defocus=[0], values=[0], focus=[0])
    with pytest.raises(ValueError, match="another version"):
        ObservationDataset.load(tmp_path / "old.npz")


def test_a_muon_step_keeps_the_directions_and_levels_their_sizes():
    step = orthogonalise(torch.tensor([[5.0, 0], [0, -0.1], [0, 0]]))
    assert step.flatten().tolist() == pytest.approx([1, 0, 0, -1, 0, 0], abs=0.35)


def test_a_users_sweeps_train_an_actor_that_evaluates_and_runs(run_cli, tmp_path):
    in_focus = write_sweep(tmp_path / "sweeps" / "desk")
    for command in (
        "pdaf-offline train --sweep sweeps --scenes 0 --iterations 24 --out mine.onnx",
        "pdaf-offline evaluate --sweep sweeps --controller actor=mine.onnx --out report",
        "pdaf focus --sweep sweeps/desk --model mine.onnx --start 0 --json",
    ):
        finished = run_cli(*command.split(), cwd=tmp_path)
        assert finished.returncode == 0, finished.stderr
    assert abs(json.loads(finished.stdout)["final"] - in_focus) <= 37.5
    report = json.loads((tmp_path / "report" / "results.json").read_text())
    assert report["tables"]["live"]["actor=mine"]["missed_percent"]["value"] == 0
