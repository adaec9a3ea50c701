"""The kit's timings of what a pool is asked for: long recordings, live streams, the default models and more cores."""

import asyncio
import math
from collections.abc import Iterator
from functools import cached_property

import calls
import kit_weights
import peers
import pool
from clips import Clip, word_error_rate
from kit_parts import (
    BINARY,
    DEVICE,
    EVERYTHING,
    FULL,
    KIT,
    KIT_FILES,
    LEAST_PERCENT_THE_SAME,
    Parts,
    agreement,
    cycle,
    output,
    start_up_lines,
)

CARRIED = [KIT / "pair" / name for name in ("parakeet", "whisper") if (KIT / "pair").exists()]
PAIR_NAMES = [f"model.name={CARRIED[0]}", f"model.also={CARRIED[1]}"] if CARRIED else ["model.name=auto"]
DEFAULT_PAIR = [*PAIR_NAMES, "batch.memory=0.8"]
AS_BY_DEFAULT = ["--timestamps", "--detect"]


class Load:
    """Each part yields lines of the report, and raises if it fails."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.size = parts, parts.size
        self.recording = Clip(KIT / "speech" / parts.size.recording, parts.timed_clips[0].language, "")

    @cached_property
    def pull_error(self) -> str:
        """Unless they were carried, the default models come from the hub, or from a cache that was filled before."""
        for folder in CARRIED:
            kit_weights.unpack(folder)
        if CARRIED:
            return ""
        try:
            output(
                [str(BINARY), *(f"--set={setting}" for setting in KIT_FILES), "model", "pull"], {"HF_HUB_OFFLINE": "0"}
            )
        except RuntimeError as error:
            return str(error).splitlines()[-1]
        return ""

    def recordings(self, worker: pool.Worker) -> str:
        """One recording is limited by its decoder, and several by the engine or by `queue.max_bytes`."""
        counts = [1, 8] if self.size is FULL and DEVICE == "gpu" else [1]
        runs = (worker.replay([self.recording] * count, count, AS_BY_DEFAULT) for count in counts)
        speeds = (f"{run.audio_s_per_s:.1f} audio s/s for {count}" for count, run in zip(counts, runs, strict=True))
        return f"{self.recording.path.stem} s of MP3: {', '.join(speeds)} at once"

    def streams(self, worker: pool.Worker) -> Iterator[str]:
        seconds, clips = self.size.call_seconds, self.parts.timed_clips
        for count in self.size.streams:
            played = [calls.call(clips, seconds, seed) for seed in range(count)]
            heard = asyncio.run(calls.play_all(calls.listen(worker, clips[0].language, partials=True), played))
            yield (
                "{streams} streams held and {refused} refused: lag {lag_median_s:.2f} s at the median and {lag_95_s:.2f} s "
                "at p95, {word_errors:.2f}% word errors"
            ).format(**calls.summary(played, heard, math.inf if count == 1 else seconds))

    def long_recordings(self) -> Iterator[str]:
        with self.parts.worker(f"engine.device={DEVICE}") as worker:
            yield self.recordings(worker)

    def live_streams(self) -> Iterator[str]:
        with self.parts.worker(f"engine.device={DEVICE}") as worker:
            yield from self.streams(worker)

    def default_pair(self) -> Iterator[str]:
        if self.pull_error:
            yield f"not run: {self.pull_error}"
            return
        clips = self.parts.clips
        if CARRIED:
            yield "with the matrices rounded to about 4 bits"
        with self.parts.worker(*DEFAULT_PAIR, f"engine.device={DEVICE}") as worker:
            yield from start_up_lines(worker)
            heard = worker.report(clips, len(clips), EVERYTHING)["transcripts"]
            errors = word_error_rate([clip.text for clip in clips], [each["text"] for each in heard])
            requests = cycle(self.parts.timed_clips, self.size.requests if DEVICE == "gpu" else len(clips))
            speed = worker.replay(requests, self.size.in_flight[-1], AS_BY_DEFAULT).audio_s_per_s
            yield f"{errors:.2f}% word errors; {speed:.1f} audio s/s over {len(requests)} requests"
            alone = worker.replay(self.parts.timed_clips, 1, AS_BY_DEFAULT).median_latency_ms
            yield f"one clip alone takes {alone:.0f} ms at the median"
            yield self.recordings(worker)
        if DEVICE == "gpu":
            with self.parts.worker(*DEFAULT_PAIR, "engine.device=cpu") as worker:
                text, _, times = agreement(worker.report(clips, len(clips), EVERYTHING)["transcripts"], heard)
            yield f"as on the CPU in 8 bits are {text:.1f}% of words and {times:.1f}% of word times"
            # The two differ in their rounding too.
            if text < LEAST_PERCENT_THE_SAME - 2:
                raise RuntimeError("the words are not the CPU's")

    def cpu_speed(self, threads: int, settings: list[str]) -> tuple[float, str]:
        clips = cycle(self.parts.timed_clips, min(self.size.requests, max(4, 4 * threads)))
        with self.parts.worker("engine.device=cpu", f"engine.threads={threads}", *settings) as worker:
            device = next(line for line in worker.log if " loaded " in line).partition("device=")[2].split('"')[1]
            return worker.replay(clips, 32, AS_BY_DEFAULT).audio_s_per_s, device

    def cpu_kernels(self) -> Iterator[str]:
        for settings in [], ["engine.kernels=ggml"], ["engine.kind=whispercpp"]:
            speed, device = self.cpu_speed(peers.CORES, settings)
            yield f"{' '.join(settings) or 'default'} on {device}: {speed:.1f} audio s/s"

    def cpu_cores(self) -> Iterator[str]:
        counts = [*(4**power for power in range(4) if 4**power < peers.CORES), peers.CORES]
        models = {"whisper-base": []} if self.pull_error else {"whisper-base": [], "the default pair": DEFAULT_PAIR}
        for name, settings in models.items():
            for threads in counts:
                yield f"{name} with engine.threads={threads}: {self.cpu_speed(threads, settings)[0]:.1f} audio s/s"
