"""The Python package and its command, from the wheel that `scripts/test` builds and installs."""

import asyncio
import io
import json
import logging
import os
import pickle
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import numpy
import pytest
import whisperq
from conftest import FIXTURES, LARGE, ROOT, WEATHER, eventually, speaker_models, voice_model, words
from test_live import weather

FILE = FIXTURES / "weather.wav"
SETTINGS = {"audio.voice_model": voice_model(), "speakers": {"models": speaker_models()}}
LOAD = f"import whisperq\nstt = whisperq.Transcriber('openai/whisper-tiny', settings={SETTINGS!r})\n"


def load(**settings):
    return whisperq.Transcriber("openai/whisper-tiny", settings=SETTINGS | settings)


@pytest.fixture(params=["in process", "pool"])
def stt(request):
    if request.param == "pool":
        pool = request.getfixturevalue("pool")
        pool.worker()
    with whisperq.connect(pool.url) if request.param == "pool" else load() as own:
        yield own


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("audio") / "long.flac"
    subprocess.run(["ffmpeg", "-v", "error", "-stream_loop", "1500", "-i", FILE, file], check=True)
    return file


def test_every_form_of_audio_gives_the_same_words(stt):
    samples = numpy.frombuffer(weather(16000, pause=0), "<i2")
    floats = numpy.frombuffer(weather(44100, "f32le", 0), "<f4")
    with FILE.open("rb") as file:
        for audio in (FILE, str(FILE), LARGE, memoryview(LARGE), file, io.BytesIO(LARGE)):
            assert words(stt.transcribe(audio).text) == WEATHER
    stereo = numpy.stack([floats, floats])
    for audio, rate in [
        (samples, 16000),
        (samples.astype(">i4") << 16, 16000),
        (floats.astype(float), 44100),
        (stereo, 44100),
        (stereo.T, 44100),
    ]:
        assert words(stt.transcribe(audio, sampling_rate=rate, language="en").text) == WEATHER

    read = io.BytesIO(LARGE)
    read.read()
    for audio, options, code, cause in [
        (b"text", {}, "bad_audio", "not audio"),
        ("absent.wav", {}, "bad_request", "absent.wav"),
        (FIXTURES, {}, "bad_request", "folder"),
        (FILE, {"language": "klingon"}, "bad_request", "klingon"),
        (samples, {}, "bad_request", "sampling_rate"),
        (samples.astype(int), {"sampling_rate": 16000}, "bad_request", "int64"),
        (numpy.zeros((50, 50)), {"sampling_rate": 16000}, "bad_request", "shape"),
        (floats * numpy.nan, {"sampling_rate": 16000}, "bad_audio", "NaN"),
        (io.StringIO("text"), {}, "bad_request", "binary mode"),
        (None, {}, "bad_request", "NoneType"),
        (file, {}, "bad_request", "closed file"),
        (read, {}, "bad_request", "seek"),
        (numpy.zeros((0, 2)), {"sampling_rate": 16000}, "bad_audio", "no samples"),
    ]:
        with pytest.raises(whisperq.Error, match=cause) as caught:
            stt.transcribe(audio, **options)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (copy.code, copy.retryable) == (code, False)
    with pytest.raises(TypeError, match="use `prompt`"):
        stt.transcribe(FILE, initial_prompt="a")


def test_a_transcript_is_typed_prints_well_and_gives_subtitles_and_a_dict(stt):
    known = {"<b>john": FIXTURES / "speakers/john.opus"}
    result = stt.transcribe(
        FIXTURES / "speakers/dialogue.opus", known_speakers=known, speakers=(1, 3), word_timestamps=True
    )
    assert [paragraph.split(":")[0] for paragraph in str(result).split("\n\n")] == ["A", "<b>john"] * 2
    assert result.words[0].speaker == result.turns[0].speaker == "A" and result.chunks[0].start < result.duration
    assert result.srt().startswith("1\n00:00:00,") and "<v A>" in result.vtt() and result.subtitles is None
    assert (
        "&lt;b&gt;john" in result._repr_html_()
        and len(repr(result)) < 200
        and pickle.loads(pickle.dumps(result)) == result
    )
    jsonschema.validate(result.to_dict(), json.loads((ROOT / "docs/schema/reply.json").read_text()))


def test_the_options_and_results_are_those_of_the_protocol():
    request, reply = (json.loads((ROOT / f"docs/schema/{name}.json").read_text()) for name in ("request", "reply"))
    assert all(re.search(rf"\b{name}[:,]", whisperq.Options.__doc__) for name in whisperq.Options.__annotations__)
    assert set(whisperq.Options.__annotations__) == set(request["properties"]) - {"accept_object"}
    for name in ("Chunk", "Word", "Turn", "Speaker", "Paragraph", "Skipped", "Statistics", "Timings", "Reply"):
        own = getattr(whisperq, name.replace("Reply", "Transcript")).__dataclass_fields__
        assert set(own) - {"_cues"} == set(reply["$defs"][name]["properties"])


def test_many_files_come_in_order_with_failures_as_items(stt):
    files = [FILE, b"text", FIXTURES / "german.opus", "absent.wav"] * 3

    async def gather():
        return [result async for result in stt.transcribe_many_async(iter(files), concurrency=2)]

    for results in (list(stt.transcribe_many(files)), asyncio.run(gather())):
        assert [getattr(it, "code", None) or it.language for it in results] == [
            "en",
            "bad_audio",
            "de",
            "bad_request",
        ] * 3
    for one in (str(FILE), FILE, numpy.zeros(16000)):
        with pytest.raises(TypeError, match="for one"):
            next(stt.transcribe_many(one, sampling_rate=16000))


def test_a_generator_may_delete_its_files_be_slow_or_fail_and_gets_no_other_files_text(stt, tmp_path, long_file):
    scratch, results = tmp_path / "scratch", []

    def files():
        for source in (FILE, FIXTURES / "german.opus"):
            yield shutil.copy(source, scratch)
        scratch.write_bytes(FILE.read_bytes() + bytes(3_000_000))
        yield scratch
        scratch.unlink()
        for source in (long_file, FILE):
            yield shutil.copy(source, scratch)
        while not results:
            time.sleep(0.2)
            yield b"text"
        raise OSError("gone")

    with pytest.raises(OSError, match="gone"):
        results.extend(stt.transcribe_many(files(), concurrency=10_000))
    first, second, deleted, overwritten, last = results[:5]
    assert (first.language, second.language) == ("en", "de") and words(deleted.text) == words(last.text) == WEATHER
    assert "written to" in overwritten.message


def test_a_dataset_with_a_length_may_use_one_path_for_all_its_files(stt, tmp_path):
    class Dataset(list):
        def __iter__(self):
            return (shutil.copy(source, tmp_path / "scratch") for source in super().__iter__())

    results = stt.transcribe_many(Dataset([FILE, FIXTURES / "german.opus"] * 4))
    assert [result.language for result in results] == ["en", "de"] * 4


def test_threads_and_tasks_share_batches_and_warnings_go_to_logging(caplog):
    stt = load(**{"batch.max_size": 4, "batch.max_wait_ms": 600_000})

    async def together():
        return await asyncio.gather(*(stt.transcribe_async(FILE, language="en") for _ in range(4)))

    with ThreadPoolExecutor(4) as threads, caplog.at_level(logging.WARNING, "whisperq"):
        results = list(threads.map(lambda _: stt.transcribe(FILE, language="en", model="other"), range(4)))
    assert [result.batch_size for result in results + asyncio.run(together())] == [4] * 8 and "ignored" in caplog.text
    stt.close()
    with pytest.raises(whisperq.Error, match="closed"):
        stt.transcribe(FILE)
    with pytest.raises(whisperq.Error, match="engine.threads"):
        load(**{"engine.thread": 1})


def test_a_live_stream_gives_its_events_to_a_loop_of_either_kind(stt):
    audio = weather(16000)
    with stt.live(language="en", word_timestamps=True) as stream:
        stream.send(audio)
        stream.send(numpy.frombuffer(audio, "<i2") / 32768)
        for wrong in ("f4", "i4"):
            with pytest.raises(whisperq.Error, match="full scale"):
                stream.send(numpy.frombuffer(audio, "<i2").astype(wrong))
        stream.end()
        events = list(stream)
    assert [words(event.text) for event in events if event.type == "final"] == [WEATHER] * 2 and events[
        -1
    ].type == "done"
    with pytest.raises(whisperq.Error, match="ended"):
        stream.send(audio)

    async def converse():
        async with await stt.live_async(sampling_rate=8000, encoding="mulaw", silence_ms=0, partials=False) as stream:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(stream), 0.05)
            await stream.send_async(weather(8000, "mulaw"))
            await stream.commit_async()
            return await anext(event async for event in stream if event.type == "final")

    assert "weather" in asyncio.run(converse()).text


def test_a_stream_that_has_lost_its_worker_says_so(pool, caplog):
    worker = pool.worker()
    with whisperq.connect(pool.url) as stt, stt.live():
        worker.stop()
        eventually(lambda: "waits for another" in caplog.text)


def test_a_pool_has_jobs(pool):
    with pytest.raises(whisperq.Error, match="nats.url") as caught:
        whisperq.connect("http://127.0.0.1:1")
    assert not caught.value.retryable
    with pytest.raises(whisperq.Error, match="cannot connect") as caught:
        pool.server.kill()
        whisperq.connect(pool.url)
    assert caught.value.retryable
    pool.start_server("-js")
    pool.worker().stop()
    stt = whisperq.connect(pool.url)
    job, dropped = stt.submit(LARGE, id="first"), stt.submit(FILE)
    stt.cancel(dropped)
    assert stt.result(job) is None and [own.state for own in stt.jobs()] == ["failed", "queued"]
    pool.worker()
    assert words(stt.wait("first").text) == WEATHER and "windy" in stt.result(job).srt()

    async def again():
        own = await whisperq.connect_async(pool.url)
        with pytest.raises(whisperq.Error, match="cancelled"):
            await own.wait_async(dropped)
        for job in await own.jobs_async():
            await own.delete_async(job)
        return await own.wait_async(await own.submit_async(FILE))

    assert asyncio.run(again()).duration > 2 and len(stt.jobs()) == 1
    jobless = whisperq.connect(pool.url, settings={"nats.prefix": "other"})
    for own, code in (stt, "bad_request"), (jobless, "unavailable"):
        for method in own.cancel, own.delete:
            with pytest.raises(whisperq.Error) as raised:
                method("first")
            assert raised.value.code == code


def test_ctrl_c_cancels_the_work_and_a_terminal_has_shown_a_bar(pool, long_file):
    worker = pool.worker()
    for begin in (LOAD, f"import whisperq\nstt = whisperq.connect({pool.url!r})\n"):
        screen, terminal = pty.openpty()
        # A test run in the background inherits an ignored SIGINT.
        begin += "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
        program = [sys.executable, "-c", begin + f"stt.transcribe({str(long_file)!r})"]
        with subprocess.Popen(program, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as child:
            os.close(terminal)
            shown = b""
            while b"s of audio" not in shown:
                shown += os.read(screen, 4096)
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == -signal.SIGINT
    eventually(lambda: worker.metric('requests_total{outcome="cancelled"}') == 1)


def test_auto_goes_over_a_default_language_and_an_exit_handler_may_transcribe():
    assert load(**{"defaults.language": "de"}).transcribe(FILE, language="auto").language == "en"
    handler = f"import atexit, whisperq\natexit.register(lambda: print(stt.transcribe({str(FILE)!r})))\n"
    assert words(subprocess.check_output([sys.executable, "-c", handler + LOAD], text=True, timeout=120)) == WEATHER


def test_a_fork_gets_an_error_and_its_parent_goes_on():
    code = f"""
import os, sys
if os.fork() == 0:
    for attempt in (lambda: stt.transcribe(b"a"), whisperq.Transcriber):
        try:
            attempt()
        except whisperq.Error as error:
            print(error)
    sys.exit()
print(os.wait()[1], stt.transcribe({str(FILE)!r}))
"""
    output = subprocess.check_output([sys.executable, "-c", LOAD + code], text=True, timeout=120)
    assert output.count("after a fork") == 2 and words(output).endswith("0 " + WEATHER)


def test_transcribers_that_are_dropped_leave_no_threads_or_memory():
    def held():
        status = Path("/proc/self/status").read_text()
        return [int(re.search(name + r":\s*(\d+)", status)[1]) for name in ("Threads", "RssAnon")]

    def cycle(count):
        for _ in range(count):
            stt = load()
            failures.extend(stt.transcribe_many([FILE, b"text", "absent.wav"], language="en"))

    failures = []
    cycle(3)
    threads, kilobytes = held()
    cycle(8)
    eventually(lambda: time.sleep(0.1) or held()[0] <= threads)
    assert held()[1] - kilobytes < 20_000


def test_the_wheel_has_the_command_and_types_that_match():
    command = Path(sys.executable).with_name("whisperq")
    flags = ["--local", "--model=openai/whisper-tiny", f"--set=audio.voice_model={voice_model()}"]
    assert words(subprocess.check_output([command, "transcribe", *flags, FILE], text=True)) == WEATHER
    assert subprocess.run([sys.executable, "-m", "whisperq", "jobs", "--nothing"], check=False).returncode == 2
    assert Path(whisperq.__file__).with_name("py.typed").exists()
    subprocess.run([sys.executable, "-m", "mypy.stubtest", "whisperq._native", "--concise"], check=True)
