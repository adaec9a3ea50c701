#!/usr/bin/env python3
"""Converts a Parakeet TDT checkpoint for ONNX Runtime, sherpa-onnx and OpenVINO. parakeet_peers.py runs it when needed.

There are three graphs: the encoder, for one clip with no padding; one step of the decoder; and the joint network.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peers
import sherpa_export
import torch
from parakeet_peers import GRAPHS, MAX_SECONDS, exported, features, pieces
from torch.nn import functional

FORMATS = ("onnx", "onnxruntime", "sherpa-onnx", "openvino", "openvino-static")
MAX_FRAMES = MAX_SECONDS * 100 // 8 + 1


def attention(module: Any, x: Any, positions: Any) -> Any:
    """`positions` has the projected relative positions, from MAX_FRAMES - 1 down to -MAX_FRAMES."""
    frames, heads = x.shape[1], module.config.num_attention_heads
    query, key, value = (
        project(x).view(1, -1, heads, module.head_dim).transpose(1, 2)
        for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    by_content = (query + module.bias_u[:, None]) @ key.transpose(2, 3)
    by_distance = (query + module.bias_v[:, None]) @ positions[..., MAX_FRAMES - frames : MAX_FRAMES + frames]
    # Reading the rows one element shorter shifts each by one more than the last, from distances to keys.
    shifted = by_distance.flatten(2)[..., frames - 1 : -1].view(1, heads, frames, -1)[..., :frames]
    weights = ((by_content + shifted) * module.scaling).softmax(-1)
    return module.o_proj((weights @ value).transpose(1, 2).reshape(1, -1, heads * module.head_dim))


def convolution(module: Any, x: Any) -> Any:
    """The pointwise convolutions are matrix products, so that they are quantised. The depthwise one is
    two-dimensional, since ONNX Runtime has blocked kernels only for those."""
    x = functional.glu(functional.linear(x, module.pointwise_conv1.weight))
    x = module.depthwise_conv(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0]
    return functional.linear(functional.silu(x), module.pointwise_conv2.weight)


def prepare(model: Any) -> None:
    """Computes what depends on no audio, and reshapes the convolutions for `convolution`."""
    config = model.config.encoder_config
    width, taps = config.hidden_size, config.conv_kernel_size
    sinusoids = model.encoder.encode_positions(torch.zeros(1, MAX_FRAMES + 1, 1))[:, 1:]
    for layer in model.encoder.layers:
        projected = layer.self_attn.relative_k_proj(sinusoids).view(1, 2 * MAX_FRAMES, config.num_attention_heads, -1)
        layer.register_buffer("positions", projected.permute(0, 2, 3, 1).contiguous())
        conv = layer.conv
        fused: Any = torch.nn.utils.fuse_conv_bn_eval(conv.depthwise_conv, conv.norm)
        conv.depthwise_conv = torch.nn.Conv2d(width, width, (1, taps), padding=(0, taps // 2), groups=width)
        conv.depthwise_conv.load_state_dict({"weight": fused.weight[:, :, None], "bias": fused.bias})
        for pointwise in (conv.pointwise_conv1, conv.pointwise_conv2):
            pointwise.weight.data = pointwise.weight[..., 0]


def encoder(model: Any, mels: Any) -> Any:
    x = model.encoder.subsampling(mels) * model.encoder.input_scale
    for layer in model.encoder.layers:
        x = x + 0.5 * layer.feed_forward1(layer.norm_feed_forward1(x))
        x = x + attention(layer.self_attn, layer.norm_self_att(x), layer.positions)
        x = x + convolution(layer.conv, layer.norm_conv(x))
        x = layer.norm_out(x + 0.5 * layer.feed_forward2(layer.norm_feed_forward2(x)))
    return model.encoder_projector(x)


def decoder(model: Any, token: Any, state: Any) -> Any:
    """The LSTM as matrix products, so that it is quantised. `state` has each layer's hidden state and cell."""
    x, states = model.decoder.embedding(token), []
    for index, (from_input, from_hidden, input_bias, hidden_bias) in enumerate(model.decoder.lstm.all_weights):
        hidden, cell = state[2 * index], state[2 * index + 1]
        gates = functional.linear(x, from_input, input_bias) + functional.linear(hidden, from_hidden, hidden_bias)
        admit, keep, candidate, emit = gates.split(model.config.decoder_hidden_size, -1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        x = emit.sigmoid() * cell.tanh()
        states += [x, cell]
    return model.decoder.decoder_projector(x), torch.stack(states)


def joint(model: Any, frame: Any, prediction: Any) -> Any:
    return model.joint(prediction, frame)


def to_onnx(name: str, folder: Path) -> None:
    from transformers import ParakeetForTDT

    model = ParakeetForTDT.from_pretrained(name, dtype=torch.float32).eval()
    prepare(model)

    def export(graph: Callable[..., Any], inputs: dict[str, Any], axes: dict[str, dict[int, str]]) -> None:
        module: Any = torch.nn.ModuleList([model]).eval()
        module.forward = lambda *arguments: graph(model, *arguments)
        path = str(folder / f"{graph.__name__}.onnx")
        torch.onnx.export(module, (*inputs.values(),), path, input_names=[*inputs], dynamic_axes=axes, dynamo=False)

    config = model.config
    vector = torch.zeros(1, 1, config.decoder_hidden_size)
    state = torch.zeros(2 * config.num_decoder_layers, *vector.shape)
    export(decoder, {"token": torch.tensor([[0]]), "state": state}, {})
    export(joint, {"frame": vector, "prediction": vector.clone()}, {})
    export(encoder, {"mels": torch.zeros(1, 100, config.encoder_config.num_mel_bins)}, {"mels": {1: "time"}})


def to_onnxruntime(source: Path, folder: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    # Without VNNI, sums of products of 8-bit weights saturate.
    settings = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": not peers.cpu_has("vnni")}
    for graph in GRAPHS:
        quantize_dynamic(source / f"{graph}.onnx", folder / f"{graph}.onnx", **settings)


def to_openvino(source: Path, folder: Path) -> None:
    """Every graph, with 8-bit weights."""
    import nncf
    import openvino

    for graph in GRAPHS:
        model = openvino.Core().read_model(source / f"{graph}.onnx")
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_SYM)
        openvino.save_model(model, folder / f"{graph}.xml", compress_to_fp16=False)


def to_openvino_static(source: Path, folder: Path, calibration: list[Any]) -> None:
    """The encoder, with 8-bit weights and 8-bit inputs to its linear layers."""
    import nncf
    import openvino

    model = openvino.Core().read_model(source / "encoder.onnx")
    # The products inside attention have no weights. They and the convolutions are little work, and stay in f32.
    products = [node for node in model.get_ops() if node.get_type_name() == "MatMul"]
    in_attention = [node.get_friendly_name() for node in products if node.get_input_partial_shape(1).is_dynamic]
    overflow_fix = nncf.OverflowFix.DISABLE if peers.cpu_has("vnni") else nncf.OverflowFix.ENABLE
    model = nncf.quantize(
        model,
        nncf.Dataset(calibration),
        subset_size=len(calibration),
        model_type=nncf.ModelType.TRANSFORMER,
        ignored_scope=nncf.IgnoredScope(names=in_attention, types=["Convolution", "GroupConvolution"]),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=overflow_fix, disable_bias_correction=True
        ),
    )
    openvino.save_model(model, folder / "encoder.xml", compress_to_fp16=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=FORMATS, help="onnx is f32, and feeds the others")
    parser.add_argument("model")
    parser.add_argument("calibration", nargs="*", type=Path, help="speech that sets OpenVINO's activation ranges")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.format == "onnx":
        with torch.no_grad():
            to_onnx(options.model, options.folder)
    elif options.format == "onnxruntime":
        to_onnxruntime(exported("onnx", options.model), options.folder)
    elif options.format == "sherpa-onnx":
        sherpa_export.export(options.model, exported("onnxruntime", options.model), options.folder)
    elif options.format == "openvino":
        to_openvino(exported("onnx", options.model), options.folder)
    else:
        audio = [piece for path in options.calibration for piece in pieces(peers.samples(path))]
        mels = [features(options.model, piece) for piece in audio]
        to_openvino_static(exported("onnx", options.model), options.folder, mels)


if __name__ == "__main__":
    main()
