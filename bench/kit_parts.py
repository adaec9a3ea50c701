"""The kit's checks of a GPU's results, and its timings of short clips and of generated shapes."""

import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import kit_weights
import peers
import pool
from clips import Clip, Run, read_manifest, word_error_rate, words

KIT = Path(__file__).resolve().parent
BINARY = KIT / "whisperq"
MODEL = KIT / "model"
DEVICE = "cpu" if (KIT / "cpu-only").exists() else "gpu"
# The check's verdict is kept with the kit, so it is made once for each binary.
KIT_FILES = [f"model.cache_dir={KIT / 'cache'}", f"audio.voice_model={KIT / 'voice.safetensors'}"]
EVERYTHING = ["--timestamps", "--word-timestamps", "--detect"]
LEAST_PERCENT_THE_SAME = 98
LEAST_PERCENT_ON_TIME = 90
ON_TIME_S = 0.1


@dataclass(frozen=True)
class Size:
    clips: int
    """The shortest of the kit's clips, if not all."""
    in_flight: list[int]
    requests: int
    """For throughput. The peers get an eighth as many, or two of their batches."""
    peer_batch: int
    runs: int
    recording: str
    streams: list[int]
    call_seconds: float
    settings: list[str]
    shape: list[str]
    minutes: float


FULL = Size(
    clips=sys.maxsize,
    in_flight=[1, 16, 128],
    requests=1024,
    peer_batch=64,
    runs=3,
    recording="600.mp3",
    streams=[32, 256] if DEVICE == "gpu" else [4 * peers.CORES],
    call_seconds=12,
    settings=[],
    shape=[],
    minutes=9.5 if DEVICE == "gpu" else 30,
)
QUICK = Size(
    clips=2,
    in_flight=[1, 2],
    requests=2,
    peer_batch=1,
    runs=1,
    recording="40.mp3",
    streams=[1],
    call_seconds=8,
    # With this memory the encoder's passes are small, and so is the warm-up.
    settings=["batch.max_size=2", "batch.max_inflight=1", "batch.memory=560MiB"],
    shape=["--layers=1", "--windows=1", "--seconds=1", "--steps=2"],
    # A software driver needs them.
    minutes=45,
)


def cycle(clips: list[Clip], count: int) -> list[Clip]:
    return list(itertools.islice(itertools.cycle(clips), count))


def output(command: list[str], variables: dict[str, str] | None = None) -> str:
    result = subprocess.run(command, check=False, capture_output=True, text=True, env=os.environ | (variables or {}))
    if result.returncode:
        raise RuntimeError(f"{Path(command[0]).name} ended with {result.returncode}\n{pool.last_lines(result.stderr)}")
    return result.stdout.strip()


def start_up_lines(worker: pool.Worker) -> Iterator[str]:
    return (line.split(maxsplit=2)[2] for line in worker.log if " loaded " in line or " WARN " in line)


class Parts:
    """Each part yields lines of the report, and raises if it fails."""

    def __init__(self, size: Size) -> None:
        self.size = size
        clips = read_manifest(KIT / "speech/manifest.tsv")
        self.clips = sorted(clips, key=lambda clip: clip.path.stat().st_size)[: size.clips]
        self.clips.sort(key=clips.index)
        language, _ = Counter(clip.language for clip in self.clips).most_common(1)[0]
        self.timed_clips = [clip for clip in self.clips if clip.language == language]
        self.reference: list[dict[str, Any]] = []
        self.own_speed = float("nan")

    @contextmanager
    def worker(self, *settings: str) -> Iterator[pool.Worker]:
        common = [f"model.name={MODEL}", "engine.hang_s=3600", *KIT_FILES]
        with pool.nats_server() as url, pool.worker(BINARY, url, [*common, *self.size.settings, *settings]) as worker:
            yield worker

    def machine(self) -> Iterator[str]:
        yield f"{platform.platform()}, {peers.CORES} cores, Python {platform.python_version()}"
        try:
            yield output(["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"])
        except (FileNotFoundError, RuntimeError) as error:
            yield f"no answer from nvidia-smi: {error}"
        yield f"{output([str(BINARY), '--version'])}, {(KIT / 'commit').read_text().strip()}"
        kit_weights.unpack(MODEL)
        yield f"whisper-base with its matrices rounded to 8 bits, and {len(self.clips)} clips"

    def cpu_text(self) -> Iterator[str]:
        # The same f16 weights as on the GPU, and not the 8-bit kernels.
        with self.worker("engine.device=cpu", "engine.kernels=ggml") as worker:
            report = worker.report(self.clips, 16, EVERYTHING)
        self.reference = report["transcripts"]
        errors = word_error_rate([clip.text for clip in self.clips], [heard["text"] for heard in self.reference])
        yield f"{sum(len(words(heard['text'])) for heard in self.reference)} words, {errors:.2f}% word errors"

    def gpu_text(self) -> Iterator[str]:
        if not self.reference:
            yield from (f"on the CPU: {line}" for line in self.cpu_text())
        faults = []
        with ExitStack() as stack:
            worker = stack.enter_context(self.worker("engine.device=gpu"))
            yield from start_up_lines(worker)
            if not any('engine="batched"' in line for line in worker.log):
                faults.append("the start-up check refused the batched engine")
                stack.close()
                worker = stack.enter_context(self.worker("engine.device=gpu", "engine.kind=batched"))
            for in_flight in self.size.in_flight:
                count = max(len(self.clips), 2 * in_flight if self.size is FULL else in_flight)
                report = worker.report(cycle(self.clips, count), in_flight, EVERYTHING)
                text, languages, times = agreement(self.reference, report["transcripts"])
                yield (
                    f"{in_flight} in flight: as on the CPU are {text:.1f}% of words, {languages:.0f}% of languages and "
                    f"{times:.1f}% of word times; {report['audio_s_per_s']:.1f} audio s/s, "
                    f"median {report['latency_ms']['p50']:.0f} ms"
                )
                if not (min(text, languages) >= LEAST_PERCENT_THE_SAME and times >= LEAST_PERCENT_ON_TIME):
                    faults.append(f"the results with {in_flight} in flight are not the CPU's")
        if faults:
            raise RuntimeError("; ".join(faults))

    def speed(self, replay: Callable[[list[Clip]], Run], requests: int, warm_up: int) -> tuple[float, str]:
        clips = cycle(self.timed_clips, requests)
        if self.size is FULL:
            replay(clips[:warm_up])
        runs = [replay(clips) for _ in range(self.size.runs)]
        speed = statistics.median(run.audio_s_per_s for run in runs)
        errors = word_error_rate([clip.text for clip in clips], runs[0].texts)
        return speed, f"{speed:.1f} audio s/s over {requests} requests, {errors:.2f}% word errors"

    def engine_speed(self, kind: str, requests: int) -> tuple[float, str]:
        with self.worker("engine.device=gpu", f"engine.kind={kind}") as worker:
            replay = partial(worker.replay, concurrency=self.size.in_flight[-1], flags=[])
            return self.speed(replay, requests, requests // 4)

    def batched(self) -> Iterator[str]:
        self.own_speed, line = self.engine_speed("batched", self.size.requests)
        yield line

    def whispercpp(self) -> Iterator[str]:
        speed, line = self.engine_speed("whispercpp", max(1, self.size.requests // 8))
        yield f"{line}; batched is {self.own_speed / speed:.2f}x"

    def transformers(self) -> Iterator[str]:
        import torch

        gpu, batch = torch.cuda.is_available(), self.size.peer_batch
        if self.size is FULL and not gpu:
            raise RuntimeError("PyTorch finds no GPU")
        speed, line = self.speed(peers.transformers(str(MODEL), batch, gpu), 2 * batch, batch)
        yield f"{line}, in batches of {batch} on the {'GPU' if gpu else 'CPU'}; batched is {self.own_speed / speed:.2f}x"

    def time_engine(self, name: str, flags: list[str], variables: dict[str, str] | None = None) -> str:
        settings = [f"--set={setting}" for setting in ["engine.device=gpu", *self.size.settings]]
        return output([str(BINARY), *settings, "time-engine", f"--shape={name}", *flags], variables)

    def parakeet_check(self) -> Iterator[str]:
        # Random layers make rounding grow, and two have every operation.
        verdict = self.time_engine("parakeet", ["--layers=2", "--check"])
        if "agrees" not in verdict:
            raise RuntimeError(verdict)
        yield verdict

    def shape(self, name: str, windows: int, variables: dict[str, str]) -> Iterator[str]:
        flags = self.size.shape or [f"--windows={windows}", "--seconds=10", "--steps=40"]
        timing = json.loads(self.time_engine(name, flags, variables))
        yield f"{' '.join(flags)}: {timing['audio_s_per_s']:.1f} audio s/s with {timing['rows']} rows"
        folding = "folded " if timing["folded"] else ""
        yield (
            "a {folding}window: host {host_ms:.2f} ms, encoder {encoder_ms:.2f} ms, decoder {decoder_ms:.2f} ms, "
            "{uploaded_bytes} bytes up and {downloaded_bytes} down; {step_operations} operations a step"
        ).format(folding=folding, **timing)


def agreement(reference: list[dict[str, Any]], heard: list[dict[str, Any]]) -> tuple[float, float, float]:
    """In percent: words, languages, and the words' times in clips whose words are the same."""
    pairs = list(zip(itertools.cycle(reference), heard))
    text = 100 - word_error_rate([a["text"] for a, _ in pairs], [b["text"] for _, b in pairs])
    on_time = [
        abs(x["start"] - y["start"]) <= ON_TIME_S and abs(x["end"] - y["end"]) <= ON_TIME_S
        for a, b in pairs
        if [word["word"] for word in a["words"]] == [word["word"] for word in b["words"]]
        for x, y in zip(a["words"], b["words"], strict=True)
    ]
    languages = statistics.mean(a["language"] == b["language"] for a, b in pairs)
    return text, 100 * languages, 100 * sum(on_time) / max(1, len(on_time))
