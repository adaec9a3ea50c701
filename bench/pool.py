"""A NATS server and whisperq workers of the benchmark's own, on loopback."""

import json
import os
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from clips import Clip, Run, write_manifest


def last_lines(log: str) -> str:
    """What a program said as it failed, without the stack trace that ggml prints."""
    return "\n".join([line for line in log.splitlines() if " INFO " not in line and "0x" not in line][-6:])


@contextmanager
def process(command: list[str], ready: str) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """Gives the process and its log up to `ready`. If it dies, the error has the end of its log."""
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log, start_new_session=True) as child:
        try:
            while ready not in (text := Path(log.name).read_text(errors="replace")):
                if child.poll() is not None:
                    raise RuntimeError("it did not start")
                time.sleep(0.05)
            yield child, text
        except Exception as error:
            if child.poll() is None:
                raise
            ending = last_lines(Path(log.name).read_text(errors="replace"))
            raise RuntimeError(f"{Path(command[0]).name} ended with {child.returncode}\n{ending}") from error
        finally:
            # With any children of its own, and even if it hangs in a driver.
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def script_output(name: str) -> str:
    return subprocess.check_output(Path(__file__).resolve().parent.parent / "scripts" / name, text=True).strip()


def voice_model() -> str:
    """The setting for Silero VAD from its makers' package, so that a benchmark does not depend on the hub."""
    return f"audio.voice_model={script_output('voice-model')}"


def speaker_models() -> str:
    return f"speakers.models={script_output('speaker-models')}"


def released_binary() -> Path:
    return Path(script_output("released-binary"))


@contextmanager
def nats_server() -> Iterator[str]:
    """Gives its URL. It takes a long recording in one message."""
    with tempfile.TemporaryDirectory() as store:
        config = Path(store, "nats.conf")
        config.write_text("max_payload: 64MB\nmax_pending: 1GB\n")
        command = ["nats-server", "-a", "127.0.0.1", "-p", "-1", "-js", "-sd", store, "-c", str(config)]
        with process(command, "Server is ready") as (_, log):
            yield "nats://" + log.split("client connections on ")[1].split()[0]


class Worker:
    def __init__(self, command: list[str], prefix: str, child: subprocess.Popen[bytes], log: str) -> None:
        self.command, self.child, self.pid, self.log = command, child, child.pid, log.splitlines()
        self.prefix = prefix

    def report(self, clips: list[Clip], concurrency: int, flags: list[str]) -> Any:
        """What `whisperq bench --json` prints."""
        with tempfile.NamedTemporaryFile() as manifest:
            write_manifest(Path(manifest.name), clips)
            command = [*self.command, "bench", manifest.name, "--json", f"--concurrency={concurrency}", *flags]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as bench:
                try:
                    # A caller would wait for a dead worker until its time-out.
                    while self.child.poll() is None:
                        with suppress(subprocess.TimeoutExpired):
                            report, errors = bench.communicate(timeout=1)
                            if bench.returncode:
                                raise RuntimeError(last_lines(errors))
                            return json.loads(report)
                finally:
                    bench.kill()
        raise RuntimeError("the worker died")

    def replay(self, clips: list[Clip], concurrency: int, flags: list[str]) -> Run:
        report = self.report(clips, concurrency, flags)
        texts = [transcript["text"] for transcript in report["transcripts"]]
        return Run(report["audio_s_per_s"], report["latency_ms"]["p50"], texts)

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status")
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6 if status.exists() else float("nan")


@contextmanager
def worker(binary: Path, url: str, settings: list[str], prefix: str = "") -> Iterator[Worker]:
    prefix = prefix or str(uuid.uuid4())
    own = [f"nats.url={url}", f"nats.prefix={prefix}", "limits.request_timeout_s=3600", "log.level=info"]
    command = [str(binary), *(f"--set={setting}" for setting in own + settings)]
    with process([*command, "serve"], " ready ") as (child, log):
        yield Worker(command, prefix, child, log)
