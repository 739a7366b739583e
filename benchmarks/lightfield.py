"""Light fields: speed beside the peers, accuracy, the real detector, and memory.

The peers are GPL and need old libraries, so they run in an environment of their own, which this
makes under .tools/ from `--peers-python` (Python 3.8 or 3.9). Times are the best of several runs,
with loading excluded. The rendered scenes use seeds that no setting was chosen on.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch
from measuring import run_measured
from PIL import Image

from pdaf_models.detection.boxes import merge_duplicates
from pdaf_offline import lightfield
from pdaf_offline.lightfield import Box, LightField
from pdaf_offline.lightfield.depth.stereo import match_box
from pdaf_offline.lightfield.sim import scenes

ROOT = Path(__file__).resolve().parents[1]
PEERS = ROOT / ".tools" / "lightfield-peers"
PEER_PINS = (
    "plenpy==0.9.2 depthy==0.4.0 color-space-converter==0.1.4 numpy==1.23.5 scipy==1.9.3 "
    "scikit-image==0.19.3 Pillow==8.3.2 matplotlib==3.7.5 imageio==2.31.6"
)
BAD_PX = 0.07
BORDER = 15
BOXES = [Box(40, 60, 128, 128), Box(200, 80, 128, 128), Box(190, 300, 128, 128)]
KNOWN_DISPARITIES = {
    "stegosaurus": {"head": (Box(30, 160, 120, 80), 1.2), "wall": (Box(60, 20, 130, 90), 0.1)},
    "flower": {"flower": (Box(30, 80, 200, 165), -0.57), "ground": (Box(60, 0, 150, 60), -0.7)},
}


def measure_min_seconds(work, repeats=5):
    def measure_once():
        start_s = time.perf_counter()
        work()
        return time.perf_counter() - start_s

    return min(measure_once() for _ in range(repeats))


def compute_badpix(disparity, truth, mask=None):
    inside = np.zeros(truth.shape, bool)
    inside[BORDER:-BORDER, BORDER:-BORDER] = True
    is_bad = ~(np.abs(disparity - truth) <= BAD_PX)
    return 100 * float(is_bad[inside if mask is None else inside & mask].mean())


def to_view_array(field):
    """A whole square grid, as [row, column, y, x, 3]."""
    views = field.views[np.lexsort(field.offsets.T)].permute(0, 2, 3, 1).expand(-1, -1, -1, 3)
    side = round(len(views) ** 0.5)
    return views.reshape(side, side, *views.shape[1:]).numpy()


def run_peers(python, field, names, repeats):
    installed = PEERS / "pins.txt"
    if not installed.is_file() or installed.read_text() != PEER_PINS:
        subprocess.run([python, "-m", "venv", PEERS], check=True)
        install = [PEERS / "bin" / "python", "-m", "pip", "install", "-q", *PEER_PINS.split()]
        subprocess.run(install, check=True, stdout=sys.stderr)
        installed.write_text(PEER_PINS)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        np.save(directory / "views.npy", to_view_array(field))
        script = [PEERS / "bin" / "python", Path(__file__).with_name("lightfield_peers.py")]
        arguments = [directory / "views.npy", directory, str(repeats), *names]
        subprocess.run(script + arguments, check=True, stdout=subprocess.DEVNULL)
        seconds = json.loads((directory / "seconds.json").read_text())
        return seconds, {name: np.load(directory / f"{name}.npy") for name in names}


def run_command(*arguments):
    """Its JSON, and its peak memory in MB."""
    command = [Path(sys.executable).with_name("pdaf-offline"), "lightfield", *arguments, "--json"]
    run = run_measured(command)
    return json.loads(run.output), run.peak_mb


def benchmark_speed(data, peers_python):
    field = lightfield.load_light_field(data / "antinous")
    layers = np.linspace(-2, 2, 21)
    report = {
        "refocus_s": measure_min_seconds(lambda: lightfield.focal_stack(field, layers)),
        "depth_s": measure_min_seconds(lambda: lightfield.estimate_depth(field)),
    }
    known = lightfield.find_disparity_range(field)
    for method, stereo in (("defocus", False), ("stereo", True)):
        for suffix, searched in (("", None), ("_range_known", known)):
            options = {"boxes": BOXES, "stereo": stereo, "disparity_range": searched}
            seconds = measure_min_seconds(
                lambda o=options: lightfield.locate_objects(field, **o), 10
            )
            report[f"three_boxes_{method}{suffix}_per_s"] = 1 / seconds
    if peers_python:
        seconds, _ = run_peers(peers_python, field, ["plenpy_refocus", "depthy_depth"], 2)
        report |= {f"{name}_s": value for name, value in seconds.items()}
        report["refocus_speedup"] = seconds["plenpy_refocus"] / report["refocus_s"]
        report["depth_speedup"] = seconds["depthy_depth"] / report["depth_s"]
    return report


def benchmark_public(data, peers_python):
    report = {}
    for name in ("backgammon", "antinous"):
        field = lightfield.load_light_field(data / name)
        truth = np.asarray(Image.open(data / name / "gt_disp_lowres.pfm"))
        report[name] = {"badpix": compute_badpix(lightfield.estimate_depth(field).disparity, truth)}
        if peers_python:
            _, maps = run_peers(peers_python, field, ["plenpy_depth", "depthy_depth"], 1)
            for peer, located in maps.items():
                # Each peer is scored in whichever sign convention suits it.
                score = min(compute_badpix(sign * located, truth) for sign in (1, -1))
                report[name][peer.removesuffix("depth") + "badpix"] = score
    for name, regions in KNOWN_DISPARITIES.items():
        field = lightfield.load_light_field(data / name)
        located = lightfield.locate_objects(field, boxes=[box for box, _ in regions.values()])
        report[name] = {
            region: {"known": known, "found": item.disparity}
            for (region, (_, known)), item in zip(regions.items(), located, strict=True)
        }
    return report


def compare_view_counts(scene, field):
    """The paper's Table 1: bad pixels in each object's box, from two views and from all.

    Both are told the scene's range.
    """
    pair = [field.centre_index, field.find_nearest_view(field.angular_radius, 0)]
    fields = {"two_views": LightField(field.views[pair], field.offsets[pair]), "all_views": field}
    truth = scene.render_disparity()
    searched = float(truth.min()) - 0.5, float(truth.max()) + 0.5
    for layer in scene.objects:
        inside = truth[layer.box.slices]
        maps = {name: match_box(item, layer.box, searched) for name, item in fields.items()}
        yield {
            name: 100 * float((np.abs(depth.disparity - inside) > BAD_PX).mean())
            for name, depth in maps.items()
        }


def benchmark_rendered(side, scene_count):
    report = {}
    for make in (
        scenes.make_smooth_scene,
        scenes.make_cluttered_scene,
        scenes.make_patterned_scene,
    ):
        frames, objects, table = [], [], []
        for seed in range(100, 100 + scene_count):
            scene = make(seed, side)
            field, truth = scene.render_light_field(), scene.render_disparity()
            disparity = lightfield.estimate_depth(field).disparity
            covered = np.any([scene.render_mask(layer).numpy() for layer in scene.objects], axis=0)
            frames.append(compute_badpix(disparity, truth))
            objects.append(compute_badpix(disparity, truth, covered))
            table += compare_view_counts(scene, field)
        report[make.__name__] = {
            "badpix": float(np.mean(frames)),
            "badpix_worst_scene": max(frames),
            "badpix_on_objects": float(np.mean(objects)),
            **{f"boxes_{key}": float(np.mean([row[key] for row in table])) for key in table[0]},
        }
    return report


def benchmark_detector(data):
    detect = lightfield.OnnxDetector(lightfield.fetch_default_detector())

    def describe_objects(field):
        return [
            {key: getattr(item, key) for key in ("label", "box", "disparity", "found_on")}
            for item in lightfield.locate_objects(field, detect)
        ]

    scene = scenes.make_fenced_scene(seed=100)
    fenced = scene.render_light_field()
    report = {
        "fence": {
            "centre_view": [item.label for item in merge_duplicates(detect(fenced.view()))],
            "true_disparity": float(scene.objects[0].disparity),
            "located": describe_objects(fenced),
        }
    }
    if data:
        report["dino"] = describe_objects(lightfield.load_light_field(data / "dino"))
    with tempfile.TemporaryDirectory() as directory:
        truth = run_command("capture", "--sim", "--seed", 100, "--out", directory)[0]["truth"]
        located = {item["label"]: item for item in run_command("locate", directory)[0]["objects"]}
    report["capture"] = {
        item["label"]: {
            "true_m": item["distance_m"],
            "found_m": located.get(item["label"], {}).get("distance_m"),
        }
        for item in truth
    }
    return report


def benchmark_memory(side):
    """Whole commands, loading included, on colour light fields of 9x9 and 17x17 views."""
    scene = scenes.make_fenced_scene(side, coverage=0.3, seed=100)
    scene = replace(scene, layers=[replace(a, disparity=a.disparity / 2) for a in scene.layers])
    views = to_view_array(scene.render_light_field(17, 17))
    report = {}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for grid, array in (("9x9", views[4:13, 4:13]), ("17x17", views)):
            np.save(path := directory / "views.npy", array)
            commands = {
                "depth": ["depth", path, "--out", directory / "depth.pfm"],
                "refocus": ["refocus", path, "--out", directory / grid],
                "locate --box": ["locate", path, "--box", f"8,8,{side // 4},{side // 4}"],
                "locate": ["locate", path],
                "to-sweep": ["to-sweep", path, "--out", directory / f"sweep-{grid}"],
            }
            for label, arguments in commands.items():
                start_s = time.perf_counter()
                peak_mb = run_command(*arguments)[1]
                seconds = time.perf_counter() - start_s
                report[f"{grid} {label}"] = {"seconds": seconds, "peak_mb": peak_mb}
    return report


def benchmark_misaligned(data):
    """BadPix with mounting errors of 1.5 px and 0.2 degrees, less a constant offset."""
    from pdaf_offline.lightfield.sim.real_cameras import misalign_views

    report = {}
    for name in ("backgammon", "antinous"):
        field = lightfield.load_light_field(data / name)
        truth = np.asarray(Image.open(data / name / "gt_disp_lowres.pfm"))
        row = report[name] = {
            "clean": compute_badpix(lightfield.estimate_depth(field).disparity, truth)
        }
        for seed in (100, 101, 102):
            views = to_view_array(misalign_views(field, 1.5, 0.2, seed=seed))
            disparity = lightfield.estimate_depth(lightfield.load_light_field(views)).disparity
            row[f"seed_{seed}"] = compute_badpix(disparity - np.median(disparity - truth), truth)
    return report


def benchmark_lenslet(data, side, scene_count):
    """The real capture's pitch, and BadPix of rendered lenslet images beside their source views."""
    from pdaf_offline.lightfield.sim.real_cameras import PlenopticCamera, find_decoded_origin

    report, sources = {}, {}
    for seed in range(100, 100 + scene_count):
        scene = scenes.make_cluttered_scene(seed, side)
        sources[f"cluttered_{seed}"] = scene.render_light_field(), scene.render_disparity()
    if data:
        real = str(data.parent / "lenslet/guv/{}_GUVExperim1.tif").format
        frames = {"white_image": real("Radiometry"), "dark_image": real("DarkFrame")}
        report["guv_pitch_px"] = {
            label: lightfield.load_light_field(real("Lightfield"), **options).lenslet_pitch_px
            for label, options in (("image_alone", {}), ("white_and_dark", frames))
        }
        for name in ("backgammon", "antinous"):
            truth = np.asarray(Image.open(data / name / "gt_disp_lowres.pfm"))
            sources[name] = lightfield.load_light_field(data / name), truth
    for name, (field, truth) in sources.items():
        source_disparity = lightfield.estimate_depth(field).disparity
        for layout in ("square", "hexagonal"):
            images = PlenopticCamera(is_hexagonal=layout == "hexagonal").render_images(field)
            with tempfile.TemporaryDirectory() as directory:
                raw, white, dark = paths = [Path(directory, f"{n}.tif") for n in range(3)]
                for path, image in zip(paths, images, strict=True):
                    Image.fromarray(image).save(path)
                decoded = lightfield.load_light_field(raw, white_image=white, dark_image=dark)
            region = Box(*find_decoded_origin(field, decoded), *decoded.bounds[2:]).slices
            report[f"{name} {layout}"] = {
                "source_badpix": compute_badpix(source_disparity[region], truth[region]),
                "badpix": compute_badpix(
                    lightfield.estimate_depth(decoded).disparity, truth[region]
                ),
            }
    return report


def benchmark_cuda(side):
    """Each operation's time on both devices, and the fraction of results that differ."""
    if not torch.cuda.is_available():
        return {"error": "torch finds no CUDA device"}
    field = scenes.make_cluttered_scene(100, side).render_light_field()
    boxes = [Box(*(value * side // 512 for value in box)) for box in BOXES]
    fields = {
        "8-bit": field,
        "16-bit": replace(field, views=(field.views.int() * 257).to(torch.uint16)),
    }

    def locate(source, **options):
        return [item.disparity for item in lightfield.locate_objects(source, **options)]

    def detect_box(_):
        return [lightfield.Detection("object", 0.9, boxes[0])]

    operations = {
        "depth": (lambda f: lightfield.estimate_depth(f).disparity, BAD_PX),
        "refocus": (lambda f: lightfield.focal_stack(f, np.linspace(-2, 2, 21)), 1e-3),
        "locate defocus": (lambda f: locate(f, boxes=boxes, stereo=False), 0.01),
        "locate stereo": (lambda f: locate(f, boxes=boxes), 0.01),
        "locate wide range": (lambda f: locate(f, boxes=boxes, disparity_range=(-4, 4)), 0.01),
        "locate on stack": (lambda f: locate(f, detector=detect_box), 0.01),
    }
    report = {"device": torch.cuda.get_device_name()}
    for bits, cpu_field in fields.items():
        for name, (run, tolerance) in operations.items():
            try:
                cuda_field = cpu_field.to("cuda")
                errors = np.abs(np.subtract(run(cuda_field), run(cpu_field)))
                mismatch = float(np.mean(~(errors <= tolerance)))
                row = {"passed": mismatch < 0.01, "mismatch_fraction": mismatch}
                # Every operation returns NumPy values, so the GPU has finished when it returns.
                for device, source in (("cpu", cpu_field), ("cuda", cuda_field)):
                    row[f"{device}_ms"] = 1000 * measure_min_seconds(
                        lambda r=run, s=source: r(s), 3
                    )
            except Exception:  # noqa: BLE001  (report every failure in one run)
                row = {"passed": False, "error": traceback.format_exc(limit=-3)}
            report[f"{name}, {bits}"] = row
    return report


def print_report(value, indent=""):
    for key, item in value.items():
        if isinstance(item, dict):
            click.echo(f"{indent}{key}")
            print_report(item, indent + "  ")
        else:
            text = f"{item:.3f}" if isinstance(item, float) else item
            click.echo(f"{indent}{key}: {text}")


PARTS = ("speed", "public", "rendered", "misaligned", "lenslet", "detector", "memory")


@click.command(help=__doc__)
@click.option("--only", multiple=True, type=click.Choice(PARTS), help="Run this part. Repeats.")
@click.option(
    "--data", type=click.Path(path_type=Path), default=ROOT.parent / "shared/data/lightfield"
)
@click.option("--peers-python", help="Python 3.8 or 3.9. Without it, the peers are left out.")
@click.option("--side", default=512, show_default=True, help="Of the rendered scenes.")
@click.option("--scenes", "count", default=3, show_default=True, help="Rendered, of each kind.")
@click.option("--cuda", is_flag=True, help="Only compare CUDA with the CPU, on rendered scenes.")
@click.option("--threads", type=int, help="The number of torch threads. [default: all cores]")
@click.option("--json", "as_json", is_flag=True)
def main(only, data, peers_python, side, count, cuda, threads, as_json):
    if threads:
        torch.set_num_threads(threads)
    data = data if data.is_dir() else None
    no_data = {"skipped": "the public light fields are missing; see --data"}
    parts = {
        "speed": lambda: benchmark_speed(data, peers_python) if data else no_data,
        "public": lambda: benchmark_public(data, peers_python) if data else no_data,
        "rendered": lambda: benchmark_rendered(side, count),
        "misaligned": lambda: benchmark_misaligned(data) if data else no_data,
        "lenslet": lambda: benchmark_lenslet(data, side // 2, count),
        "cuda": lambda: benchmark_cuda(side),
        "detector": lambda: benchmark_detector(data),
        "memory": lambda: benchmark_memory(side),
    }
    report = {"threads": torch.get_num_threads(), "cores": os.cpu_count()}
    report |= {name: parts[name]() for name in (["cuda"] if cuda else only or PARTS)}
    if as_json:
        click.echo(json.dumps(report))
    else:
        print_report(report)


if __name__ == "__main__":
    main()
