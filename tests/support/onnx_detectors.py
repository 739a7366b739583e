"""Tiny ONNX models with the output layouts of real detectors."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def _save_model(path, nodes, constants, input_shape, outputs, names=()):
    graph = helper.make_graph(
        nodes,
        "detector",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    if names:
        helper.set_model_props(model, {"names": repr(dict(enumerate(names)))})
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


def write_constant_detector(path, names=(), **outputs):
    """Write a model for 64x64 images whose outputs are the given arrays."""
    constants = {f"{name}_value": np.float32([value]) for name, value in outputs.items()}
    nodes = [helper.make_node("Identity", [f"{name}_value"], [name]) for name in outputs]
    return _save_model(path, nodes, constants, [1, 3, 64, 64], outputs, names)


def write_red_square_yunet(path):
    """Write a model with YuNet's outputs, whose faces are red 32x32 cells of a BGR input."""
    nodes, constants, outputs = [], {}, []
    for stride in (8, 16, 32):
        pooling = {"kernel_shape": [stride] * 2, "strides": [stride] * 2}
        nodes.append(helper.make_node("AveragePool", ["input"], [f"pooled_{stride}"], **pooling))
        heads = {"cls": [0], "obj": [0], "bbox": [0.5, 0.5, 0, 0], "kps": [0] * 10}
        for head, bias in heads.items():
            name = f"{head}_{stride}"
            weights = np.zeros((len(bias), 3, 1, 1), np.float32)
            if head in ("cls", "obj") and stride == 32:
                weights[0, :, 0, 0] = -1 / 255, 0, 1 / 255
            constants |= {f"{name}_w": weights, f"{name}_b": np.float32(bias)}
            constants[f"{name}_shape"] = np.int64([1, -1, len(bias)])
            nodes += [
                helper.make_node(
                    "Conv",
                    [f"pooled_{stride}", f"{name}_w", f"{name}_b"],
                    [f"{name}_map"],
                    kernel_shape=[1, 1],
                ),
                helper.make_node("Transpose", [f"{name}_map"], [f"{name}_t"], perm=[0, 2, 3, 1]),
                helper.make_node("Reshape", [f"{name}_t", f"{name}_shape"], [name]),
            ]
            outputs.append(name)
    return _save_model(path, nodes, constants, [1, 3, 640, 640], outputs)
