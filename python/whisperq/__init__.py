"""Speech to text, in this process or on a pool of workers.

stt = whisperq.Transcriber()  # or whisperq.connect("nats://127.0.0.1:4222")
print(stt.transcribe("call.mp3", speakers=True))
"""

from ._errors import Error
from ._inputs import Audio, Options
from ._live import Event, Stream
from ._native import VERSION as __version__
from ._pool import Job, Pool, connect, connect_async
from ._results import Chunk, Paragraph, Skipped, Speaker, Statistics, Timings, Transcript, Turn, Word
from ._transcriber import BaseTranscriber, Transcriber

__all__ = [
    "Audio",
    "BaseTranscriber",
    "Chunk",
    "Error",
    "Event",
    "Job",
    "Options",
    "Paragraph",
    "Pool",
    "Skipped",
    "Speaker",
    "Statistics",
    "Stream",
    "Timings",
    "Transcriber",
    "Transcript",
    "Turn",
    "Word",
    "__version__",
    "connect",
    "connect_async",
]
