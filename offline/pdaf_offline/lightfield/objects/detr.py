"""The default detector: DETR (Carion et al. 2020), fetched from its publisher and kept as ONNX.

Only the forward pass is written here, over the published weights, so that the export needs
neither timm nor torchvision.
"""

import io
import json
import os
import warnings
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from pdaf_hw.storage.atomic_write import write_atomically

REPOSITORY = "facebook/detr-resnet-50"
REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
EXPORT_FORMAT = 1
RESNET_BLOCKS = (3, 4, 6, 3)
BACKBONE = "model.backbone.conv_encoder.model"
WIDTH = 256
HEADS = 8
TRANSFORMER_LAYERS = 6
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


class Detr(torch.nn.Module):
    """Maps an image [1, 3, y, x] in 0 to 1 to class scores and normalised centre-size boxes."""

    def __init__(self, weights: dict[str, Tensor]):
        super().__init__()
        self._weights = weights

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        mean, deviation = torch.tensor([IMAGENET_MEAN, IMAGENET_DEVIATION])[..., None, None]
        features = self._run_backbone((image - mean) / deviation)
        features = functional.conv2d(features, *self._get_parameters("model.input_projection"))
        memory, position_codes = features.flatten(2).transpose(1, 2), _encode_positions(features)
        for index in range(TRANSFORMER_LAYERS):
            layer = f"model.encoder.layers.{index}"
            memory = self._apply_attention(
                f"{layer}.self_attn", memory, position_codes, memory, position_codes
            )
            memory = self._feed_forward(layer, memory)
        queries = self._weights["model.query_position_embeddings.weight"][None]
        state = torch.zeros_like(queries)
        for index in range(TRANSFORMER_LAYERS):
            layer = f"model.decoder.layers.{index}"
            state = self._apply_attention(f"{layer}.self_attn", state, queries, state, queries)
            state = self._apply_attention(
                f"{layer}.encoder_attn", state, queries, memory, position_codes
            )
            state = self._feed_forward(layer, state)
        state = boxes = self._apply_layer_norm("model.decoder.layernorm", state)
        for index in range(2):
            boxes = self._apply_linear(f"bbox_predictor.layers.{index}", boxes).relu()
        # The last class is "no object".
        scores = self._apply_linear("class_labels_classifier", state).softmax(-1)[..., :-1]
        return scores, self._apply_linear("bbox_predictor.layers.2", boxes).sigmoid()

    def _get_parameters(self, name: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]

    def _apply_linear(self, name: str, values: Tensor) -> Tensor:
        return functional.linear(values, *self._get_parameters(name))

    def _apply_layer_norm(self, name: str, values: Tensor) -> Tensor:
        return functional.layer_norm(values, (WIDTH,), *self._get_parameters(name))

    def _apply_convolution(self, name: str, norm: str, values: Tensor, stride: int = 1) -> Tensor:
        kernel = self._weights[f"{name}.weight"]
        values = functional.conv2d(values, kernel, None, stride, int(kernel.shape[-1]) // 2)
        mean, variance = (self._weights[f"{norm}.running_{part}"] for part in ("mean", "var"))
        return functional.batch_norm(values, mean, variance, *self._get_parameters(norm))

    def _run_backbone(self, values: Tensor) -> Tensor:
        values = self._apply_convolution(f"{BACKBONE}.conv1", f"{BACKBONE}.bn1", values, 2).relu()
        values = functional.max_pool2d(values, 3, 2, 1)
        for stage, blocks in enumerate(RESNET_BLOCKS, start=1):
            for index in range(blocks):
                block = f"{BACKBONE}.layer{stage}.{index}"
                stride = 2 if index == 0 and stage > 1 else 1
                inner = self._apply_convolution(f"{block}.conv1", f"{block}.bn1", values).relu()
                inner = self._apply_convolution(
                    f"{block}.conv2", f"{block}.bn2", inner, stride
                ).relu()
                inner = self._apply_convolution(f"{block}.conv3", f"{block}.bn3", inner)
                if index == 0:
                    skip = f"{block}.downsample"
                    values = self._apply_convolution(f"{skip}.0", f"{skip}.1", values, stride)
                values = (values + inner).relu()
        return values

    def _apply_attention(
        self,
        name: str,
        state: Tensor,
        position_codes: Tensor,
        source: Tensor,
        source_position_codes: Tensor,
    ) -> Tensor:
        query, key, value = (
            self._apply_linear(f"{name}.{part}_proj", values)
            .view(1, -1, HEADS, WIDTH // HEADS)
            .transpose(1, 2)
            for part, values in (
                ("q", state + position_codes),
                ("k", source + source_position_codes),
                ("v", source),
            )
        )
        mixed = functional.scaled_dot_product_attention(query, key, value)
        update = self._apply_linear(f"{name}.out_proj", mixed.transpose(1, 2).reshape(1, -1, WIDTH))
        return self._apply_layer_norm(f"{name}_layer_norm", state + update)

    def _feed_forward(self, layer: str, state: Tensor) -> Tensor:
        update = self._apply_linear(
            f"{layer}.fc2", self._apply_linear(f"{layer}.fc1", state).relu()
        )
        return self._apply_layer_norm(f"{layer}.final_layer_norm", state + update)


def _encode_positions(features: Tensor) -> Tensor:
    """Return [1, position, WIDTH]: sinusoidal codes of each position's row, then its column."""
    ones = torch.ones_like(features[0, 0])
    rates = 2 * torch.pi / 10000 ** (torch.arange(WIDTH // 4) / (WIDTH // 4))
    codes = []
    for dim in (0, 1):
        angles = (ones.cumsum(dim) / ones.sum(dim, keepdim=True)).reshape(1, -1, 1) * rates
        codes.append(torch.stack([angles.sin(), angles.cos()], dim=3).reshape(1, -1, WIDTH // 2))
    return torch.cat(codes, dim=2)


def get_detector_cache_path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "pdaf" / f"detr-resnet-50-{REVISION[:12]}-v{EXPORT_FORMAT}.onnx"


def fetch_default_detector() -> Path:
    """Return the default detector's ONNX file. The first call downloads (167 MB) and exports it.

    Raises `OSError` if the download fails.
    """
    path = get_detector_cache_path()
    if path.is_file():
        return path
    import onnx
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    try:
        config, weights = (
            Path(hf_hub_download(REPOSITORY, name, revision=REVISION))
            for name in ("config.json", "model.safetensors")
        )
    except OSError as error:
        raise OSError(
            f"cannot download the detector {REPOSITORY} ({error}); use --detector FILE or --box"
        ) from None
    exported = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Detr(load_file(weights)),
            (torch.zeros(1, 3, 96, 128),),
            exported,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=["scores", "boxes"],
            dynamic_axes={"image": {2: "height", 3: "width"}},
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load_from_string(exported.getvalue())
    names = json.loads(config.read_text("utf-8"))["id2label"]
    onnx.helper.set_model_props(model, {"names": json.dumps(names)})
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, model.SerializeToString())
    return path
