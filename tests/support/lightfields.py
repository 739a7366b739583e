"""Small light fields with known depth, and detector files."""

from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from pdaf_offline.lightfield import Box
from pdaf_offline.lightfield.sim import scenes
from pdaf_offline.lightfield.sim.renderer import LayeredScene

FRAME = Box(0, 0, 96, 80)
CARD = Box(28, 20, 40, 40)
NEAR, FAR = 1.13, -0.62


def make_card(rng, box, disparity, contrast):
    layer = scenes.make_backdrop(rng, box.expand(-scenes.BACKDROP_MARGIN), disparity, contrast)
    return replace(layer, label="card")


@cache
def make_card_field(columns=5, rows=5, box=CARD, card_contrast=0.06, wall_contrast=0.06):
    """A card at `NEAR` before a wall at `FAR`. Shared between tests, so leave it unchanged."""
    rng = np.random.default_rng(1)
    layers = [
        scenes.make_backdrop(rng, FRAME, FAR, wall_contrast),
        make_card(rng, box, NEAR, card_contrast),
    ]
    return LayeredScene(FRAME.width, FRAME.height, layers).render_light_field(columns, rows)


def to_view_array(field):
    """[row, column, y, x, channel]."""
    columns, rows = np.ptp(field.offsets, axis=0) + 1
    views = field.views[np.lexsort(field.offsets.T)].permute(0, 2, 3, 1)
    return views.reshape(rows, columns, *views.shape[1:]).numpy().copy()


def make_star_field(scene):
    """The 33 views of a 9x9 grid that lie on its axes and diagonals."""
    steps = range(-4, 5)
    offsets = [(c, r) for r in steps for c in steps if c * r == 0 or abs(c) == abs(r)]
    rng = np.random.default_rng(0)
    views = torch.stack([scene.render_view(offset, rng) for offset in offsets])
    return replace(make_card_field(), views=views, offsets=np.array(offsets))


def _save_model(path, nodes, constants, side, shape, names):
    graph = helper.make_graph(
        nodes,
        "detector",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, side, side])],
        [helper.make_tensor_value_info("output0", TensorProto.FLOAT, shape)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    if names:
        helper.set_model_props(model, {"names": repr(dict(enumerate(names)))})
    onnx.save(model, path)
    return path


def save_constant_detector(path, table, names=(), side=64):
    """A model that always outputs `table`."""
    table = np.asarray(table, np.float32)[None]
    nodes = [helper.make_node("Identity", ["table"], ["output0"])]
    return _save_model(path, nodes, {"table": table}, side, table.shape, names)


def save_red_patch_detector(path, side=128, window=16, box_side=50):
    """A YOLOv8-layout model that finds patches in which every pixel is redder than it is green."""
    centres = np.arange(0, side - window + 1, 4) + window / 2
    x, y = (axis.ravel() for axis in np.meshgrid(centres, centres))
    boxes = np.stack([x, y, np.full_like(x, box_side), np.full_like(x, box_side)])
    pooling = {"kernel_shape": [window, window], "strides": [4, 4]}
    nodes = [
        helper.make_node("Conv", ["images", "green_less_red"], ["greenness"]),
        helper.make_node("MaxPool", ["greenness"], ["greenest"], **pooling),
        helper.make_node("Mul", ["greenest", "gain"], ["redness"]),
        helper.make_node("Tanh", ["redness"], ["score_map"]),
        helper.make_node("Reshape", ["score_map", "flat"], ["scores"]),
        helper.make_node("Concat", ["boxes", "scores"], ["output0"], axis=1),
    ]
    constants = {
        "green_less_red": np.float32([-1, 1, 0]).reshape(1, 3, 1, 1),
        "gain": np.float32(-2.5),
        "flat": np.int64([1, 1, -1]),
        "boxes": np.float32(boxes[None]),
    }
    return _save_model(path, nodes, constants, side, [1, 5, len(x)], ["red thing"])
