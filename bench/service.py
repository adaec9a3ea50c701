"""Measures the gateway as a service, with the default models.

    python bench/service.py MANIFEST [--only throughput|flood|deltas|upload]

It needs nats-server, ffmpeg and curl on the PATH, and for `upload` 8 GB in the temporary folder.
"""

import argparse
import asyncio
import base64
import functools
import http.server
import json
import re
import statistics
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import msgpack
import openai
from caller import stream
from clips import Clip, read_manifest, spread, word_error_rate
from pool import Worker, nats_server, process, voice_model, worker
from scoring import normalised

import nats

CALLERS = 32
FLOODERS = 300


@dataclass
class Gateway:
    url: str
    pid: int
    keys: dict[str, str]

    def peak_megabytes(self) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1000

    async def post(self, session: aiohttp.ClientSession, key: str, audio: bytes) -> int:
        # The caller shares the cores, so it does as little as one over NATS.
        form = (
            b'--edge-of-the-form\r\nContent-Disposition: form-data; name="file"\r\n\r\n%b\r\n--edge-of-the-form--'
            % audio
        )
        kind = "multipart/form-data; boundary=edge-of-the-form"
        headers = {"Authorization": f"Bearer {self.keys[key]}", "Content-Type": kind}
        async with session.post(self.url + "/v1/audio/transcriptions", data=form, headers=headers) as answer:
            await answer.read()
            return int(answer.status)


@contextmanager
def gateway(binary: Path, url: str, *settings: str) -> Iterator[Gateway]:
    with tempfile.TemporaryDirectory() as folder:
        file = f"--set=gateway.keys_file={folder}/keys.toml"
        add = [str(binary), "keys", "add", file, "--audio-seconds-per-day=10000000"]
        keys = {
            name: subprocess.run([*add, name], capture_output=True, text=True, check=True).stdout.strip()
            for name in ("heavy", "light")
        }
        command = [
            str(binary),
            "gateway",
            "--listen=127.0.0.1:0",
            f"--nats-url={url}",
            file,
            *(f"--set={it}" for it in settings),
        ]
        with process(command, "listening for HTTP") as (child, log):
            time.sleep(1)
            yield Gateway("http://" + re.findall(r"address=(\S+)", log)[0], child.pid, keys)


async def seconds_for(files: list[bytes], send: Callable[[bytes], Awaitable[None]]) -> float:
    waiting = iter(files)

    async def caller() -> None:
        for audio in waiting:
            await send(audio)

    began = time.monotonic()
    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return time.monotonic() - began


async def throughput(own: Gateway, url: str, files: list[bytes], rounds: int) -> None:
    async with aiohttp.ClientSession() as session, await nats.connect(url) as client:

        async def over_http(audio: bytes) -> None:
            assert await own.post(session, "heavy", audio) == 200

        async def over_nats(audio: bytes) -> None:
            assert "text" in msgpack.unpackb((await client.request("whisperq.transcribe", audio, 600)).data)

        ratios = []
        for turn in range(rounds):
            took = {send: await seconds_for(files, send) for send in [over_nats, over_http][:: (-1) ** turn]}
            ratios.append(took[over_nats] / took[over_http])
    print(f"throughput against NATS: median {statistics.median(ratios):.3f} of", [round(it, 3) for it in ratios])


async def flood(own: Gateway, files: list[bytes]) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def light(name: str) -> None:
            times, statuses = [], Counter[int]()
            for audio in files[:: len(files) // 20]:
                began = time.monotonic()
                statuses[await own.post(session, "light", audio)] += 1
                times.append(time.monotonic() - began)
                await asyncio.sleep(0.3)
            print(
                f"light key, {name}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s, {dict(statuses)}"
            )

        async def heavy(first: int) -> None:
            while True:
                status = await own.post(session, "heavy", files[first % len(files)])
                flooded[status] += 1
                if status != 200:
                    await asyncio.sleep(1)

        flooded = Counter[int]()
        await light("idle")
        flooders = [asyncio.create_task(heavy(first)) for first in range(FLOODERS)]
        await asyncio.sleep(5)
        await light(f"beside {FLOODERS} callers")
        print(f"the flood's answers: {dict(flooded)}")
        assert all(flooder.cancel() for flooder in flooders)


async def deltas(own: Gateway, pool: Worker, url: str, clips: list[Clip]) -> None:
    """Two callers speak at a time. A wait counts from the start of the speech, as the session reports it."""
    api = openai.AsyncOpenAI(websocket_base_url=own.url.replace("http", "ws") + "/v1", api_key=own.keys["light"])
    turns, waits = asyncio.Semaphore(2), []

    async def speak(clip: Clip) -> str:
        decode = ["ffmpeg", "-v", "error", "-i", str(clip.path), "-ar", "24000", "-ac", "1", "-f", "s16le", "-"]
        async with turns, api.realtime.connect(model="gpt-transcribe") as call:
            audio = await asyncio.to_thread(subprocess.check_output, decode) + bytes(36_000)
            await call.session.update(
                session={
                    "type": "transcription",
                    "audio": {"input": {"turn_detection": {"type": "server_vad", "prefix_padding_ms": 0}}},
                }
            )
            began, starts, texts = time.monotonic(), {}, []

            async def send() -> None:
                for at in range(0, len(audio), 1920):
                    await asyncio.sleep(began + (at + 1920) / 48_000 - time.monotonic())
                    await call.input_audio_buffer.append(audio=base64.b64encode(audio[at : at + 1920]).decode())
                # A change of settings is answered once the audio so far is transcribed.
                await call.session.update(
                    session={"type": "transcription", "audio": {"input": {"turn_detection": None}}}
                )

            sending = asyncio.create_task(send())
            async for event in call:
                if event.type == "input_audio_buffer.speech_started":
                    starts[event.item_id] = began + event.audio_start_ms / 1000
                elif event.type == "conversation.item.input_audio_transcription.delta" and event.item_id in starts:
                    waits.append(time.monotonic() - starts.pop(event.item_id))
                elif event.type == "conversation.item.input_audio_transcription.completed":
                    texts.append(event.transcript)
                elif event.type == "session.updated" and sending.done():
                    break
        return " ".join(texts)

    settled = await asyncio.gather(*map(speak, clips))
    async with await nats.connect(url) as client:
        finals = [(await stream(client, pool, clip.path, {}))["text"] for clip in clips]
    references = [normalised(clip.text, clip.language) for clip in clips]
    errors = [
        word_error_rate(
            references, [normalised(text, clip.language) for text, clip in zip(texts, clips, strict=True)], str.split
        )
        for texts in (settled, finals)
    ]
    late = sum(wait > 2 for wait in waits)
    print(
        f"first delta: median {statistics.median(waits):.2f} s, longest {max(waits):.2f} s, {late} of {len(waits)} over 2 s"
    )
    print(f"word errors: {errors[0]:.2f} with deltas, {errors[1]:.2f} with finals alone")


def upload(binary: Path, url: str, clips: list[Clip]) -> None:
    """Three hours of 48 kHz stereo WAV."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "list").write_text("".join(f"file '{clip.path}'\n" for clip in clips * 100))
        encode = ["-t", "10800", "-ar", "48000", "-ac", "2", f"{folder}/long.wav"]
        subprocess.run(
            ["ffmpeg", "-v", "fatal", "-safe", "0", "-f", "concat", "-i", f"{folder}/list", *encode], check=True
        )
        site = http.server.ThreadingHTTPServer(
            ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
        )
        threading.Thread(target=site.serve_forever, daemon=True).start()
        place = f"http://127.0.0.1:{site.server_port}"
        for name, how in (
            ("curl", ["-F", f"file=@{folder}/long.wav"]),
            ("URL", ["--json", json.dumps({"url": place + "/long.wav"})]),
        ):
            with gateway(binary, url, f"gateway.allow_urls={place}") as own:
                curl = ["curl", "-sS", "--fail-with-body", "--oauth2-bearer", own.keys["heavy"]]
                before, began = own.peak_megabytes(), time.monotonic()
                job = json.loads(subprocess.check_output([*curl, *how, own.url + "/v1/jobs"]))
                queued, at = time.monotonic() - began, f"{own.url}/v1/jobs/{job['id']}"
                while job["state"] in ("queued", "running"):
                    job = json.loads(subprocess.check_output([*curl, at + "?wait=300"]))
                words = len(json.loads(subprocess.check_output([*curl, at + "/result"]))["words"])
                took = f"queued in {queued:.0f} s, done in {time.monotonic() - began:.0f} s"
                print(
                    f"{name}: {job['duration']} s of audio, {words} words, {took}, {own.peak_megabytes() - before:.0f} MB more"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--binary", type=Path, default=Path("target/release/whisperq"))
    parser.add_argument("--only", choices=["throughput", "flood", "deltas", "upload"], action="append")
    parser.add_argument("--clips", type=int, default=1000, help="use only so many")
    parser.add_argument("--rounds", type=int, default=15, help="of throughput, whose rounds vary by more than its gap")
    options = parser.parse_args()
    clips = spread(read_manifest(options.manifest), options.clips)
    files = [clip.path.read_bytes() for clip in clips]
    with (
        nats_server() as url,
        worker(options.binary, url, [voice_model()], "whisperq") as pool,
        gateway(options.binary, url) as own,
    ):
        parts: dict[str, Callable[[], None]] = {
            "throughput": lambda: asyncio.run(throughput(own, url, files, options.rounds)),
            "deltas": lambda: asyncio.run(deltas(own, pool, url, clips)),
            "flood": lambda: asyncio.run(flood(own, files)),
            "upload": lambda: upload(options.binary, url, clips),
        }
        for name in options.only or parts:
            parts[name]()


if __name__ == "__main__":
    main()
