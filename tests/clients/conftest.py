"""Other people's clients against the real binary, which `scripts/test` builds first."""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import pytest

import nats

ROOT = Path(__file__).parents[2]
BINARY = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/whisperq"
FIXTURES = ROOT / "tests/fixtures"
# With enough silence after it to need the Object Store.
LARGE = (FIXTURES / "weather.wav").read_bytes() + bytes(200_000)
WEATHER = "the weather will be cold and windy tomorrow morning"


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


def needs_nats(test):
    """For a test of jobs, of NATS callers or of a worker that comes or goes. `test_local.py` runs the others again."""
    test.needs_nats = True
    return test


def voice_model():
    return subprocess.check_output(ROOT / "scripts/voice-model", text=True).strip()


def speaker_models():
    return subprocess.check_output(ROOT / "scripts/speaker-models", text=True).strip()


def nats_server():
    return os.environ.get("NATS_SERVER") or shutil.which("nats-server") or "/usr/sbin/nats-server"


def cluster_server():
    """Clusters need 2.10 or later, and Debian 12 has 2.9."""
    if "v2.9." not in subprocess.check_output([nats_server(), "-v"], text=True):
        return nats_server()
    return subprocess.check_output(ROOT / "scripts/newer-nats-server", text=True).strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(attempt):
    deadline = time.monotonic() + 120
    while not (found := attempt()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


class Process:
    def __init__(self, command, log, environment=None):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not re.match("WHISPERQ_|OTEL_|RUST_LOG|(?i:.*_proxy)", name)
        }
        with log.open("w") as errors:
            self.child = subprocess.Popen(command, stderr=errors, env=inherited | (environment or {}))
        self.log = log

    def logs(self, text):
        """Returns the rest of the line."""

        def look():
            ended = self.child.poll() is not None
            found = re.search(re.escape(text) + "(.*)\n", self.log.read_text())
            assert found or not ended, self.log.read_text()
            return found

        return eventually(look)[1]

    @property
    def url(self):
        return "http://" + self.logs("listening for HTTP address=")

    def metric(self, name):
        lines = urllib.request.urlopen(self.url + "/metrics").read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("whisperq_" + name))

    def kill(self):
        self.child.kill()
        self.child.wait()

    def stop(self):
        self.child.terminate()
        assert self.child.wait(120) == 0


class Pool:
    has_jobs = True

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        (folder / "nats.conf").write_text("max_payload: 200000\n")
        self.url = "nats://127.0.0.1:-1"
        self.start_server("-js")

    def close(self):
        for process in self.processes:
            process.kill()

    def start_server(self, *flags, config=None, store=None, **environment):
        """Again, it has the same port and store."""
        place = ["-a", "127.0.0.1", "-p", self.url.rsplit(":", 1)[1], "-sd", store or self.folder]
        self.server = self.spawn(
            [nats_server(), *place, "-c", config or self.folder / "nats.conf", *flags], environment
        )
        self.server.logs("Server is ready")
        self.url = "nats://" + self.server.logs("client connections on ")

    def spawn(self, command, environment=None):
        self.processes.append(Process(command, self.folder / f"{len(self.processes)}.log", environment))
        return self.processes[-1]

    def whisperq(self, command, settings, environment, *more):
        usual = ["model.name=openai/whisper-tiny", "http.listen=127.0.0.1:0", "gateway.listen=127.0.0.1:0"]
        usual += [f"audio.voice_model={voice_model()}", f"speakers.models={speaker_models()}"]
        flags = [f"--set={setting}" for setting in [f"nats.url={self.url}", *usual, *settings]]
        return self.spawn([BINARY, command, *flags, *more], environment)

    def worker(self, *settings, **environment):
        worker = self.whisperq("serve", settings, environment)
        worker.logs(" ready ")
        return worker

    def gateway(self, *settings, **environment):
        gateway = self.whisperq("gateway", settings, environment)

        def is_ready():
            try:
                return urllib.request.urlopen(gateway.url + "/readyz")
            except urllib.error.HTTPError:
                return False

        eventually(is_ready)
        return gateway

    def run(self, *arguments):
        flags = [f"--nats-url={self.url}", f"--set=gateway.keys_file={self.folder}/keys.toml"]
        return subprocess.check_output([BINARY, *arguments, *flags[: 1 + (arguments[0] == "keys")]], text=True)

    def keys(self, **limits):
        """Returns the setting that names the file, and each key."""
        made = [self.run("keys", "add", name, *flags.split()).strip() for name, flags in limits.items()]
        return f"gateway.keys_file={self.folder}/keys.toml", *made

    def request(self, subject, body, headers=None):
        async def send():
            async with await nats.connect(self.url) as nc:
                return (await nc.request(subject, body, timeout=120, headers=headers)).data

        return asyncio.run(send())

    def occupy(self, worker, timeout_ms):
        """Sends a request that a worker with a long batch.max_wait_ms holds until its deadline."""
        body = (FIXTURES / "german.opus").read_bytes()

        async def send():
            async with await nats.connect(self.url) as nc:
                options = {"Whisperq-Options": json.dumps({"timeout_ms": timeout_ms})}
                await nc.publish("whisperq.transcribe", body, reply="_INBOX.unread", headers=options)
                await nc.flush()

        asyncio.run(send())
        eventually(lambda: worker.metric("queue_depth") == 1)


@pytest.fixture
def pool(tmp_path):
    with closing(Pool(tmp_path)) as pool:
        yield pool
