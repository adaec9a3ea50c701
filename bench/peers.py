"""The Python peers for Whisper. Each decodes greedily, without timestamps or fallback, and is handed samples
that are already decoded, so none does more work than whisperq."""

import os
import queue
import statistics
import subprocess
import sys
import time
import wave
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from clips import Clip, Run

RATE = 16_000
CORES = len(os.sched_getaffinity(0))
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "whisperq-peers"

Hear = Callable[[Any, str], str]
"""From samples and a language to text."""

Replay = Callable[[list[Clip]], Run]

Setups = dict[str, Callable[[], Replay]]
"""The ways to run one peer: a label, and what loads it. The first suits a request that comes alone, and the last
is the likeliest to have the best throughput."""


def cpu_has(feature: str) -> bool:
    return feature in Path("/proc/cpuinfo").read_text()


@cache
def samples(path: Path) -> Any:
    import numpy

    # The GPU kit has no ffmpeg, and all its clips are like this.
    with suppress(wave.Error), wave.open(str(path)) as file:
        if file.getparams()[:3] == (1, 2, RATE):
            return numpy.frombuffer(file.readframes(file.getnframes()), numpy.int16).astype(numpy.float32) / 32768
    command = ["ffmpeg", "-v", "error", "-i", f"file:{path}", "-ac", "1", "-ar", str(RATE), "-f", "f32le", "-"]
    return numpy.frombuffer(subprocess.run(command, check=True, capture_output=True).stdout, numpy.float32)


def duration(clip: Clip) -> float:
    return len(samples(clip.path)) / RATE


def converted(peer: str, model: str, command: list[str]) -> str:
    """Runs `command`, with the output folder appended, unless it has been run before."""
    folder = CACHE / peer / model.strip("/").replace("/", "--")
    if not folder.exists():
        unfinished = folder.with_name(folder.name + ".partial")
        subprocess.run([*command, str(unfinished)], check=True, stdout=sys.stderr)
        unfinished.rename(folder)
    return str(folder)


def faster_whisper_model(model: str, workers: int, threads: int, gpu: bool) -> Any:
    from faster_whisper import WhisperModel

    command = ["ct2-transformers-converter", "--force", "--model", model, "--quantization", "int8"]
    command += ["--copy_files", "tokenizer.json", "preprocessor_config.json", "--output_dir"]
    return WhisperModel(
        converted("faster-whisper", model, command),
        device="cuda" if gpu else "cpu",
        compute_type="int8_float16" if gpu else "int8",
        cpu_threads=threads,
        num_workers=workers,
    )


def faster_whisper(model: str, workers: int, threads: int, gpu: bool) -> list[Hear]:
    engine = faster_whisper_model(model, workers, threads, gpu)

    def hear(audio: Any, language: str) -> str:
        segments, _ = engine.transcribe(
            audio, language=language or None, beam_size=1, temperature=0, without_timestamps=True
        )
        return "".join(segment.text for segment in segments)

    return [hear] * workers


def openvino_pipeline(model: str, workers: int, threads: int) -> Any:
    from openvino_genai import WhisperPipeline

    folder = converted("openvino", model, ["optimum-cli", "export", "openvino", "-m", model, "--weight-format", "int8"])
    # Pinned pipelines would all take the first core.
    return WhisperPipeline(folder, "CPU", INFERENCE_NUM_THREADS=threads, ENABLE_CPU_PINNING=workers == 1)


def openvino(model: str, workers: int, threads: int) -> list[Hear]:
    def worker() -> Hear:
        engine = openvino_pipeline(model, workers, threads)

        def hear(audio: Any, language: str) -> str:
            options = {"language": f"<|{language}|>"} if language else {}
            return str(engine.generate(audio, task="transcribe", **options).texts[0])

        return hear

    return [worker() for _ in range(workers)]


def replay(workers: list[Hear], clips: list[Clip]) -> Run:
    """Keeps every worker busy. The longest clips go first, so that the workers finish together."""
    queued = sorted(clips, key=duration, reverse=True)
    idle: queue.SimpleQueue[Hear] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def timed(clip: Clip) -> tuple[str, float]:
        hear, began = idle.get(), time.perf_counter()
        try:
            return hear(samples(clip.path), clip.language), time.perf_counter() - began
        finally:
            idle.put(hear)

    began = time.perf_counter()
    with ThreadPoolExecutor(len(workers)) as pool:
        texts, seconds = zip(*pool.map(timed, queued), strict=True)
    wall = time.perf_counter() - began
    by_clip = dict(zip(queued, texts, strict=True))
    return Run(sum(map(duration, clips)) / wall, 1000 * statistics.median(seconds), [by_clip[clip] for clip in clips])


def core_shares(load: Callable[[int, int], list[Hear]], prefix: str = "") -> Setups:
    """Each way of sharing out the cores. `load` takes the number of workers and the threads of each."""

    def loaded(workers: int) -> Replay:
        return partial(replay, load(workers, CORES // workers))

    return {f"{prefix}{n} x {CORES // n} threads": partial(loaded, n) for n in range(1, CORES + 1) if CORES % n == 0}


def transformers(model: str, batch_size: int, gpu: bool) -> Replay:
    """Batches of one language through `generate`. The spectra are computed on the device too."""
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    device, dtype = ("cuda", torch.float16) if gpu else ("cpu", torch.float32)
    processor = WhisperProcessor.from_pretrained(model)
    engine = WhisperForConditionalGeneration.from_pretrained(model, dtype=dtype).to(device)

    def hear(batch: list[Clip]) -> list[str]:
        audio = [samples(clip.path) for clip in batch]
        spectra = processor.feature_extractor(audio, sampling_rate=RATE, return_tensors="pt", device=device)
        tokens = engine.generate(spectra.input_features.to(device, dtype), language=batch[0].language or None)
        return list(processor.batch_decode(tokens, skip_special_tokens=True))

    def run(clips: list[Clip]) -> Run:
        seconds = sum(map(duration, clips))
        texts: dict[Clip, str] = {}
        began = time.perf_counter()
        for language in {clip.language for clip in clips}:
            group = [clip for clip in clips if clip.language == language]
            for first in range(0, len(group), batch_size):
                batch = group[first : first + batch_size]
                texts.update(zip(batch, hear(batch), strict=True))
        wall = time.perf_counter() - began
        return Run(seconds / wall, 1000 * wall * min(1, batch_size / len(clips)), [texts[clip] for clip in clips])

    return run


def setups(name: str, model: str, gpu: bool, concurrency: int) -> Setups:
    if name == "transformers":
        return {f"batches of {n}": partial(transformers, model, n, gpu) for n in (1, concurrency)}
    if name == "faster-whisper":
        return core_shares(partial(faster_whisper, model, gpu=gpu))
    if name == "openvino":
        return core_shares(partial(openvino, model))
    raise SystemExit(f"{name} does not run {model}")
