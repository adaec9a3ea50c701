"""Transcribes a file with nothing but the NATS and MessagePack libraries.

pip install nats-py msgpack
python transcribe.py [--job] FILE
"""

import argparse
import asyncio
import os
import random
import sys
import uuid
from pathlib import Path
from typing import Any

import msgpack
from nats.aio.client import Client
from nats.js.errors import KeyNotFoundError

import nats

Reply = dict[str, Any]


async def body(nc: Client, audio: bytes) -> bytes:
    """A file too large for a message goes into the Object Store first."""
    value: bytes | dict[str, Any] = audio
    if len(audio) > nc.max_payload - 1024:
        name = str(uuid.uuid4())
        await (await nc.jetstream().object_store("whisperq-audio")).put(name, audio)
        value = {"object": name, "delete_after": True}
    return bytes(msgpack.packb({"audio": value, "accept_object": True}))


async def read(nc: Client, data: bytes) -> Reply:
    """A reply too large for a message comes back through the Object Store."""
    reply: Reply = msgpack.unpackb(data)
    if "object" in reply:
        stored = await (await nc.jetstream().object_store("whisperq-replies")).get(reply["object"])
        reply = msgpack.unpackb(stored.data)
    return reply


async def request(nc: Client, payload: bytes) -> Reply:
    """Asks again for as long as the pool is busy."""
    while True:
        reply = await read(nc, (await nc.request("whisperq.transcribe", payload, timeout=3600)).data)
        if reply.get("error", {}).get("code") != "busy":
            return reply
        print("busy; trying again", file=sys.stderr)
        await asyncio.sleep(reply["error"]["retry_after_ms"] / 1000 * random.uniform(1, 1.5))


async def job(nc: Client, payload: bytes) -> Reply:
    """Once the publish is acknowledged, the job outlives any worker, and this program too."""
    js, job_id = nc.jetstream(), str(uuid.uuid4())
    await js.publish(f"whisperq.jobs.{job_id}", payload)
    results = await js.key_value("whisperq-results")
    while True:
        try:
            return await read(nc, (await results.get(job_id)).value or b"")
        except KeyNotFoundError:
            await asyncio.sleep(0.5)


async def main(path: Path, durable: bool) -> None:
    url = os.environ.get("NATS_URL", "nats://127.0.0.1:4222")
    async with await nats.connect(url, max_reconnect_attempts=3) as nc:
        reply = await (job if durable else request)(nc, await body(nc, path.read_bytes()))
    if "error" in reply:
        sys.exit(reply["error"]["message"])
    print(reply["text"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("file", type=Path)
    parser.add_argument("--job", action="store_true", help="send it as a durable job")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.file, arguments.job))
