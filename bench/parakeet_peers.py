"""The Python peers for Parakeet TDT. Each goes from decoded samples to text: features, encoder and greedy search."""

import copy
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import peers
from clips import Clip, Run
from peers import RATE, Hear, Replay, Setups

MAX_SECONDS = 30
GRAPHS = ("encoder", "decoder", "joint")
BATCH_SIZE = 8

# The encoder's format. Given 8-bit weights alone, OpenVINO quantises activations only if the CPU has VNNI.
OPENVINO_FORMS = {"int8 weights": "openvino", "static int8": "openvino-static"}

Graph = Callable[..., Sequence[Any]]
"""From input arrays to output arrays, both in the order of parakeet_export.py."""


def exported(form: str, model: str, calibration: Sequence[Clip] = ()) -> Path:
    command = [sys.executable, str(Path(__file__).with_name("parakeet_export.py")), form, model]
    return Path(peers.converted(form, model, [*command, *(str(clip.path) for clip in calibration)]))


@cache
def processor(model: str) -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(model)


def pieces(audio: Any) -> Iterator[Any]:
    """Cuts a long recording at the quietest 0.2 s in the second half of each MAX_SECONDS."""
    limit, step = MAX_SECONDS * RATE, RATE // 5
    while len(audio) > limit:
        quietest = (audio[limit // 2 : limit].reshape(-1, step) ** 2).sum(1).argmin()
        cut = limit // 2 + quietest * step + step // 2
        yield audio[:cut]
        audio = audio[cut:]
    yield audio


def features(model: str, audio: Any) -> Any:
    import torch

    # PyTorch's idle threads spin, which would take cores from the encoder.
    torch.set_num_threads(1)
    # The last frame is padding.
    return processor(model).feature_extractor(audio, sampling_rate=RATE, return_tensors="np").input_features[:, :-1]


def greedy(model: str, encoder: Graph, decoder: Graph, joint: Graph) -> Hear:
    import numpy
    from transformers import AutoConfig

    config, decode = AutoConfig.from_pretrained(model), processor(model).decode
    blank, vocabulary, durations = config.blank_token_id, config.vocab_size, config.durations
    start = numpy.zeros((2 * config.num_decoder_layers, 1, 1, config.decoder_hidden_size), numpy.float32)

    def search(frames: Any) -> Iterator[int]:
        prediction, state = decoder(numpy.array([[blank]]), start)
        at = symbols = 0
        while at < frames.shape[1]:
            logits = joint(frames[:, at : at + 1], prediction)[0].ravel()
            token, duration = int(logits[:vocabulary].argmax()), durations[logits[vocabulary:].argmax()]
            if token != blank:
                yield token
                prediction, state = decoder(numpy.array([[token]]), state)
                symbols += 1
            if duration or token == blank or symbols == config.max_symbols_per_step:
                at, symbols = at + max(duration, 1), 0

    def hear(audio: Any, _language: str) -> str:
        tokens = [token for piece in pieces(audio) for token in search(encoder(features(model, piece))[0])]
        return str(decode(tokens, skip_special_tokens=True))

    return hear


def onnxruntime(model: str, workers: int, threads: int) -> list[Hear]:
    from onnxruntime import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads = threads
    # Each graph has threads of its own, which must not spin while another graph runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")

    def load(graph: str) -> Graph:
        session = InferenceSession(exported("onnxruntime", model) / f"{graph}.onnx", options)
        names = [argument.name for argument in session.get_inputs()]
        return lambda *arrays: list(session.run(None, dict(zip(names, arrays, strict=True))))

    if threads == 1:
        # Such a session runs on its caller's thread, so all workers can share one copy of the weights.
        return [greedy(model, *map(load, GRAPHS))] * workers
    return [greedy(model, *map(load, GRAPHS)) for _ in range(workers)]


def sherpa_onnx(model: str, workers: int, threads: int) -> list[Hear]:
    """Runs ONNX Runtime's graphs, with its own features and search."""
    from sherpa_onnx import OfflineRecognizer

    folder = exported("sherpa-onnx", model)
    files = [*(str(folder / f"{graph}.onnx") for graph in GRAPHS), str(folder / "tokens.txt")]

    def hear(engine: Any, audio: Any, _language: str) -> str:
        texts = []
        for piece in pieces(audio):
            stream = engine.create_stream()
            stream.accept_waveform(RATE, piece)
            engine.decode_stream(stream)
            texts.append(stream.result.text)
        return " ".join(texts)

    def load() -> Hear:
        return partial(hear, OfflineRecognizer.from_transducer(*files, threads, model_type="nemo_transducer"))

    return [load()] * workers if threads == 1 else [load() for _ in range(workers)]


def openvino(model: str, form: str, calibration: list[Clip], workers: int, threads: int) -> list[Hear]:
    from openvino import Core

    core = Core()
    files = [exported(OPENVINO_FORMS[form], model, calibration) / "encoder.xml"]
    files += [exported("openvino", model) / f"{graph}.xml" for graph in GRAPHS[1:]]
    # Pinned workers would all take the first core.
    cores = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": workers == 1}

    def load(file: Path) -> Graph:
        request = core.compile_model(file, "CPU", cores).create_infer_request()
        return lambda *arrays: tuple(request.infer(arrays, share_inputs=True).to_tuple())

    return [greedy(model, *map(load, files)) for _ in range(workers)]


def generate(model: str, engine: Any, threads: int, batch: list[Any]) -> list[str]:
    import torch

    torch.set_num_threads(threads)
    inputs = processor(model)(batch, sampling_rate=RATE, return_tensors="pt").to(engine.device, engine.dtype)
    with torch.inference_mode():
        # The end of the audio stops the search. Without a limit, though, `generate` warns on every call.
        tokens = engine.generate(**inputs, max_new_tokens=inputs.input_features.shape[1]).sequences
    return list(processor(model).batch_decode(tokens, skip_special_tokens=True))


def transformers_engine(model: str, dtype: str, device: str) -> Any:
    from transformers import ParakeetForTDT

    engine: Any = ParakeetForTDT.from_pretrained(model, dtype=dtype)
    return engine.to(device)


def transformers(model: str, dtype: str, workers: int, threads: int) -> list[Hear]:
    def hear(engine: Any, audio: Any, _language: str) -> str:
        return " ".join(generate(model, engine, threads, [piece])[0] for piece in pieces(audio))

    # `generate` keeps its state on the model. Shallow copies still share the weights.
    engine = transformers_engine(model, dtype, "cpu")
    return [partial(hear, copy.copy(engine)) for _ in range(workers)]


def transformers_batched(model: str, dtype: str, device: str, batch_size: int) -> Replay:
    """Batches pieces of similar length, so that little is padding."""
    engine = transformers_engine(model, dtype, device)

    def run(clips: list[Clip]) -> Run:
        audio = [peers.samples(clip.path) for clip in clips]
        began = time.perf_counter()
        parts = [(clip, piece) for clip, samples in enumerate(audio) for piece in pieces(samples)]
        order = sorted(range(len(parts)), key=lambda part: len(parts[part][1]))
        found: dict[int, str] = {}
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            texts = generate(model, engine, peers.CORES, [parts[part][1] for part in batch])
            found.update(zip(batch, texts, strict=True))
        wall = time.perf_counter() - began
        texts = [""] * len(clips)
        for part, (clip, _) in enumerate(parts):
            texts[clip] = f"{texts[clip]} {found[part]}".strip()
        return Run(sum(map(len, audio)) / RATE / wall, 1000 * wall * min(1, batch_size / len(clips)), texts)

    return run


def setups(name: str, model: str, gpu: bool, concurrency: int, calibration: list[Clip]) -> Setups:
    if name == "transformers" and gpu:
        return {
            f"batches of {n}": partial(transformers_batched, model, "bfloat16", "cuda", n) for n in (1, concurrency)
        }
    if name == "transformers":
        dtype = "bfloat16" if peers.cpu_has("bf16") else "float32"
        batched = {f"{dtype}, batches of {BATCH_SIZE}": partial(transformers_batched, model, dtype, "cpu", BATCH_SIZE)}
        return {**peers.core_shares(partial(transformers, model, dtype), f"{dtype}, "), **batched}
    if name == "onnxruntime":
        return peers.core_shares(partial(onnxruntime, model), "dynamic int8, ")
    if name == "sherpa-onnx":
        return peers.core_shares(partial(sherpa_onnx, model), "dynamic int8, ")
    if name == "openvino":
        forms = (peers.core_shares(partial(openvino, model, form, calibration), f"{form}, ") for form in OPENVINO_FORMS)
        return {label: load for shares in forms for label, load in shares.items()}
    raise SystemExit(f"{name} does not run {model}")
