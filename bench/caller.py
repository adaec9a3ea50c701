"""Calls a worker over NATS with a file, a folder or a live stream."""

import asyncio
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import msgpack
from nats.aio.client import Client
from pool import Worker

Fields = dict[str, Any]
TIMEOUT_S = 3600


async def output(*command: str | Path, given: bytes = b"") -> bytes:
    child = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return (await child.communicate(given))[0]


async def transcribe(client: Client, worker: Worker, path: Path, fields: Fields) -> Fields:
    if path.is_dir():
        return await transcribe_folder(worker, path)
    body = msgpack.packb({**fields, "audio": path.read_bytes()})
    return dict(msgpack.unpackb((await client.request(f"{worker.prefix}.transcribe", body, TIMEOUT_S)).data))


async def transcribe_folder(worker: Worker, folder: Path) -> Fields:
    with tempfile.TemporaryDirectory() as out:
        await output(*worker.command[:3], "transcribe", f"--output-dir={out}", folder)
        texts = {file.stem: file.read_text() for file in Path(out).iterdir()}
    return {"transcripts": {file.name: texts.get(file.stem, "") for file in folder.iterdir()}}


async def stream(client: Client, worker: Worker, path: Path, fields: Fields) -> Fields:
    """Sends the file and a second of silence as fast as the worker takes them. The events are gathered as a reply."""
    probe = json.loads(await output("ffprobe", "-v", "error", "-show_streams", "-of", "json", path))
    channels = probe["streams"][0]["channels"] if fields.get("channels") == "split" else 1
    pcm = await output("ffmpeg", "-v", "error", "-i", path, "-ac", str(channels), "-ar", "16000", "-f", "s16le", "-")
    second = 32_000 * channels
    pcm += bytes(second)
    inbox = await client.subscribe(client.new_inbox())
    opening = msgpack.packb({**fields, "events": inbox.subject, "channels": channels, "partials": False})
    opened = msgpack.unpackb((await client.request(f"{worker.prefix}.live", opening, TIMEOUT_S)).data)
    events: list[Fields] = [opened] if opened.get("error") else []
    sent = 0
    while not events or not (events[-1].get("error") or events[-1]["type"] == "done"):
        while sent < len(pcm) and sent + second <= (events[-1]["offset"] if events else 0) + opened["max_ahead_bytes"]:
            frame = {"pcm": pcm[sent : sent + second], "end": sent + second >= len(pcm)}
            await client.publish(opened["subject"], msgpack.packb(frame))
            sent += second
        events.append(msgpack.unpackb((await inbox.next_msg(TIMEOUT_S)).data))
    await inbox.unsubscribe()
    finals = sorted((event for event in events if event.get("type") == "final"), key=lambda final: final["start"])
    return {
        "text": " ".join(final["text"] for final in finals),
        "language": finals[-1]["language"] if finals else None,
        "chunks": finals,
        "skipped": [event for event in events if event.get("type") == "skipped"],
        "speech_started": any(event.get("type") == "speech_started" for event in events),
        "warnings": events[-1].get("warnings"),
        "error": events[-1].get("error"),
    }
