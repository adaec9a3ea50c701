"""A pool of workers, and its durable jobs."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from . import _inputs, _native
from ._errors import Error
from ._inputs import Audio, Options, Path
from ._results import Transcript, build, transcript
from ._tasks import start, wait, wait_async
from ._transcriber import BaseTranscriber, checked_audio, file_fields

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(slots=True)
class Job:
    """A durable job, as it was when it was submitted or listed. Its `id` alone finds it again."""

    id: str
    seq: int = 0
    state: Literal["queued", "running", "done", "failed"] = "queued"
    queued_at: str | None = None
    done_s: float | None = None
    duration: float | None = None
    error: Error | None = None


class Pool(BaseTranscriber):
    """A connection to a pool, from `connect`. It has a `Transcriber`'s methods, and those of jobs."""

    def submit(self, audio: Audio, *, sampling_rate: int | None = None, **options: Unpack[Options]) -> Job:
        """Queues a recording. Once this returns, no crash of a worker or of this process loses it."""
        return wait(self._submit(audio, sampling_rate, options))

    async def submit_async(self, audio: Audio, *, sampling_rate: int | None = None, **options: Unpack[Options]) -> Job:
        """As `submit`."""
        return await wait_async(self._submit(audio, sampling_rate, options))

    def wait(self, job: Job | str) -> Transcript:
        """Waits for a job's transcript, or raises its error. Ctrl-C ends only the wait."""
        return wait(start(self._backend.wait, *_named(job), convert=transcript))

    async def wait_async(self, job: Job | str) -> Transcript:
        """As `wait`."""
        return await wait_async(start(self._backend.wait, *_named(job), convert=transcript))

    def result(self, job: Job | str) -> Transcript | None:
        """As `wait`, but None while the job is queued or running."""
        return wait(start(self._backend.result, *_named(job), convert=_if_ended))

    async def result_async(self, job: Job | str) -> Transcript | None:
        """As `result`."""
        return await wait_async(start(self._backend.result, *_named(job), convert=_if_ended))

    def jobs(self) -> list[Job]:
        """All the pool's jobs that are queued or running, or whose results are stored."""
        return wait(start(self._backend.jobs, convert=_jobs))

    async def jobs_async(self) -> list[Job]:
        """As `jobs`."""
        return await wait_async(start(self._backend.jobs, convert=_jobs))

    def cancel(self, job: Job | str) -> None:
        """Withdraws a job that has not ended. Its result is then the error `cancelled`."""
        wait(start(self._backend.cancel, _named(job)[0], convert=str))

    async def cancel_async(self, job: Job | str) -> None:
        """As `cancel`."""
        await wait_async(start(self._backend.cancel, _named(job)[0], convert=str))

    def delete(self, job: Job | str) -> None:
        """Deletes the result and the audio of a job that has ended."""
        wait(start(self._backend.delete, _named(job)[0], convert=str))

    async def delete_async(self, job: Job | str) -> None:
        """As `delete`."""
        await wait_async(start(self._backend.delete, _named(job)[0], convert=str))

    def _submit(self, audio: Audio, sampling_rate: int | None, options: Options) -> Future[Job]:
        fields = file_fields(options, sampling_rate)
        return start(
            self._backend.submit, checked_audio(audio, sampling_rate)[0], fields, convert=lambda named: Job(*named)
        )


def connect(
    url: str | None = None, *, settings: Mapping[str, object] | None = None, config: Path | None = None
) -> Pool:
    """Connects to a pool's NATS server, by default nats://127.0.0.1:4222.

    `settings` has keys such as "nats.token". They go over the WHISPERQ_* variables, and those over the TOML file `config`.
    """
    return wait(_connect(url, settings, config))


async def connect_async(
    url: str | None = None, *, settings: Mapping[str, object] | None = None, config: Path | None = None
) -> Pool:
    """As `connect`."""
    return await wait_async(_connect(url, settings, config))


def _connect(url: str | None, settings: Mapping[str, object] | None, config: Path | None) -> Future[Pool]:
    return start(
        _native.connect, config, _inputs.settings(settings or {}) + _inputs.settings({"nats.url": url}), convert=Pool
    )


def _named(job: Job | str) -> tuple[str, int]:
    return (job, 0) if isinstance(job, str) else (job.id, job.seq)


def _if_ended(reply: Mapping[str, Any] | None) -> Transcript | None:
    return None if reply is None else transcript(reply)


def _jobs(summaries: list[dict[str, Any]]) -> list[Job]:
    def error(fields: Mapping[str, Any] | None) -> Error | None:
        return Error(fields["message"], fields["code"], fields["retryable"]) if fields else None

    return [build(Job, summary | {"error": error(summary["error"])}) for summary in summaries]
