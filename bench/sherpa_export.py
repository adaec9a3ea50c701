"""Gives the 8-bit graphs of parakeet_export.py the inputs, outputs and metadata that sherpa-onnx expects of a NeMo model."""

from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper
from parakeet_peers import processor

Port = tuple[str, int, list[int | str]]
"""A name, an element type and a shape."""


def rewired(path: Path, inputs: list[Port], before: list[Any], after: list[Any], outputs: list[Port]) -> Any:
    """The nodes `before` make the graph's old inputs. Those `after` find its old outputs under the names `old0` and so on."""
    model = onnx.load(path)
    graph = model.graph
    renamed = [helper.make_node("Identity", [port.name], [f"old{index}"]) for index, port in enumerate(graph.output)]
    for index, node in enumerate(before):
        graph.node.insert(index, node)
    graph.node.extend(renamed + after)
    for ports, new in (graph.input, inputs), (graph.output, outputs):
        del ports[:]
        ports.extend(helper.make_tensor_value_info(*port) for port in new)
    return model


def reshape(source: str, target: str, shape: list[int]) -> list[Any]:
    constant = helper.make_node("Constant", [], [f"{target}_shape"], value_ints=shape)
    return [constant, helper.make_node("Reshape", [source, f"{target}_shape"], [target])]


def export(name: str, source: Path, folder: Path) -> None:
    from transformers import AutoConfig

    config, node = AutoConfig.from_pretrained(name), helper.make_node
    width, bins = config.decoder_hidden_size, config.encoder_config.num_mel_bins
    real, int32, int64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
    encoder = rewired(
        source / "encoder.onnx",
        [("signal", real, [1, bins, "time"]), ("length", int64, [1])],
        [node("Transpose", ["signal"], ["mels"], perm=[0, 2, 1])],
        [node("Transpose", ["old0"], ["frames"], perm=[0, 2, 1]), node("Shape", ["frames"], ["count"], start=2)],
        [("frames", real, [1, width, "frames"]), ("count", int64, [1])],
    )
    # sherpa-onnx carries two states without reading them. The first holds all of ours, and the second is passed through.
    layers = 2 * config.num_decoder_layers
    state: list[int | str] = [layers, 1, width]
    metadata = {"vocab_size": config.vocab_size - 1, "subsampling_factor": 8, "normalize_type": "per_feature"}
    metadata |= {"pred_rnn_layers": layers, "pred_hidden": width, "feat_dim": bins, "url": "tdt"}
    helper.set_model_props(encoder, {key: str(value) for key, value in metadata.items()})
    decoder = rewired(
        source / "decoder.onnx",
        [("target", int32, [1, 1]), ("length", int32, [1]), ("first", real, state), ("second", real, state)],
        [node("Cast", ["target"], ["token"], to=int64), *reshape("first", "state", [layers, 1, 1, width])],
        [node("Identity", [old], [new]) for old, new in [("old0", "out"), ("length", "count"), ("second", "next2")]]
        + reshape("old1", "next1", [layers, 1, width]),
        [("out", real, [1, 1, width]), ("count", int32, [1]), ("next1", real, state), ("next2", real, state)],
    )
    joint = rewired(
        source / "joint.onnx",
        [("column", real, [1, width, 1]), ("prediction", real, [1, 1, width])],
        reshape("column", "frame", [1, 1, width]),
        reshape("old0", "logits", [1, 1, 1, -1]),
        [("logits", real, [1, 1, 1, config.vocab_size + len(config.durations)])],
    )
    for graph, model in {"encoder": encoder, "decoder": decoder, "joint": joint}.items():
        onnx.save(model, folder / f"{graph}.onnx")
    tokens = [*processor(name).tokenizer.convert_ids_to_tokens(range(config.vocab_size - 1)), "<blk>"]
    lines = (f"{token} {index}\n" for index, token in enumerate(tokens))
    (folder / "tokens.txt").write_text("".join(lines), encoding="utf-8")
