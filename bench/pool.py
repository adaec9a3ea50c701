"""A NATS server and whisperq workers of the benchmark's own, on loopback."""

import json
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clips import Clip, Run, write_manifest


@contextmanager
def process(command: list[str], ready: str) -> Iterator[tuple[int, str]]:
    """Gives the process id and the log up to `ready`."""
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as child:
        try:
            while ready not in (text := Path(log.name).read_text()):
                if child.poll() is not None:
                    raise SystemExit(f"{command[0]} did not start:\n{text}")
                time.sleep(0.05)
            yield child.pid, text
        finally:
            child.terminate()


@contextmanager
def nats_server() -> Iterator[str]:
    """Gives its URL."""
    command = ["nats-server", "-a", "127.0.0.1", "-p", "-1", "-js", "-sd"]
    with tempfile.TemporaryDirectory() as store, process([*command, store], "Server is ready") as (_, log):
        yield "nats://" + log.split("client connections on ")[1].split()[0]


class Worker:
    def __init__(self, command: list[str], pid: int) -> None:
        self.command, self.pid = command, pid

    def replay(self, clips: list[Clip], concurrency: int, flags: list[str]) -> Run:
        with tempfile.NamedTemporaryFile() as manifest:
            write_manifest(Path(manifest.name), clips)
            command = [*self.command, "bench", manifest.name, "--json", f"--concurrency={concurrency}", *flags]
            report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        texts = [transcript["text"] for transcript in report["transcripts"]]
        return Run(report["audio_s_per_s"], report["latency_ms"]["p50"], texts)

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status")
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6 if status.exists() else float("nan")


@contextmanager
def worker(binary: Path, url: str, settings: list[str]) -> Iterator[Worker]:
    own = [f"nats.url={url}", f"nats.prefix={uuid.uuid4()}", "limits.request_timeout_s=3600", "log.level=info"]
    command = [str(binary), *(f"--set={setting}" for setting in own + settings)]
    with process([*command, "serve"], " ready ") as (pid, _):
        yield Worker(command, pid)
