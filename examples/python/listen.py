"""Prints the finals of 16 kHz mono s16le samples on standard input, and resumes if the worker goes away.

pip install nats-py msgpack
arecord -q -t raw -f S16_LE -r 16000 | python listen.py
"""

import asyncio
import os
import sys
import time
from typing import Any

import msgpack
from nats.aio.client import Client

import nats

FRAME_BYTES = 3200
PATIENCE_S = 60


class Lost(Exception):
    """The stream can be resumed."""


def checked(message: dict[str, Any]) -> dict[str, Any]:
    if error := message.get("error"):
        raise Lost(error["message"]) if error["retryable"] else SystemExit(error["message"])
    return message


class Stream:
    """It keeps all that another worker needs to go on."""

    def __init__(self) -> None:
        self.offset = 0
        self.audio = bytearray()  # From `offset` on.
        self.ended = False
        self.known: dict[str, Any] = {}
        self.heard = time.monotonic()

    async def read(self) -> None:
        while frame := await asyncio.to_thread(os.read, 0, FRAME_BYTES):
            self.audio += frame
            while len(self.audio) > 4 << 20:
                await asyncio.sleep(0.1)
        self.ended = True

    async def send(self, nc: Client, subject: str, max_ahead_bytes: int) -> None:
        sent, reconnects = self.offset, nc.stats["reconnects"]
        # After a break, the worker would take audio that was lost for silence.
        while nc.stats["reconnects"] == reconnects:
            start = sent - self.offset
            if frame := bytes(self.audio[start : min(start + FRAME_BYTES, max_ahead_bytes)]):
                await nc.publish(subject, msgpack.packb({"offset": sent, "pcm": frame}))
                sent += len(frame)
            elif self.ended and start == len(self.audio):
                await nc.publish(subject, msgpack.packb({"end": True}))
                return
            else:
                await asyncio.sleep(0.02)

    async def follow(self, nc: Client) -> None:
        """One opening, to its end."""
        events, reconnects, seq = await nc.subscribe(nc.new_inbox()), nc.stats["reconnects"], 0
        sending = None
        try:
            opening = {"events": events.subject, "offset": self.offset, "partials": False, **self.known}
            opened = checked(msgpack.unpackb((await nc.request("whisperq.live", msgpack.packb(opening), 5)).data))
            sending = asyncio.create_task(self.send(nc, opened["subject"], opened["max_ahead_bytes"]))
            while True:
                event, seq = checked(msgpack.unpackb((await events.next_msg(timeout=5)).data)), seq + 1
                if event["seq"] != seq or nc.stats["reconnects"] != reconnects:
                    raise Lost("messages were lost")
                del self.audio[: event["offset"] - self.offset]
                self.offset, self.heard = event["offset"], time.monotonic()
                if event["type"] == "final":
                    print(event["text"], flush=True)
                    self.known = {"final_until": [event["end"]], "last_language": [event["language"]]}
                elif event["type"] == "done":
                    return
        finally:
            if sending:
                sending.cancel()
            await events.unsubscribe()


async def main() -> None:
    stream = Stream()
    reading = asyncio.create_task(stream.read())
    async with await nats.connect(os.environ.get("NATS_URL", "nats://127.0.0.1:4222")) as nc:
        while True:
            try:
                await stream.follow(nc)
                return await reading
            except (Lost, nats.errors.TimeoutError, nats.errors.NoRespondersError) as cause:
                if time.monotonic() > stream.heard + PATIENCE_S:
                    sys.exit(f"giving up: {cause}")
                print(f"resuming: {cause}", file=sys.stderr)
                await asyncio.sleep(0.5)


if __name__ == "__main__":
    asyncio.run(main())
