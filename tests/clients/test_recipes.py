"""The code in the README and the recipes, as it is written there but for the ports."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BINARY, FIXTURES, ROOT, WEATHER, speaker_models, voice_model, words

TRAIN = FIXTURES / "train.opus"


def blocks(page, heading):
    section = (ROOT / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)


def recipe(heading):
    return blocks("docs/recipes.md", heading)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "home"
    for name in ("videos", "archive", "samples"):
        (folder / name).mkdir(parents=True)
    shutil.copy(ROOT / "samples/hello.ogg", folder / "samples")
    shutil.copy(FIXTURES / "weather.ogg", folder / "note.ogg")
    for name in ("weather.mp3", "train.opus"):
        shutil.copy(FIXTURES / name, folder / "archive")
    ffmpeg = ["ffmpeg", "-v", "error", "-i", FIXTURES / "weather.wav"]
    subprocess.run([*ffmpeg, "-f", "lavfi", "-i", "color=s=64x64:d=3", folder / "talk.mp4"], check=True)
    sides = "[0]apad=whole_dur=8[a];[1]aresample=16000,adelay=3500,apad=whole_dur=8[b];[a][b]join=map=0.0-FL|1.0-FR"
    subprocess.run([*ffmpeg, "-i", TRAIN, "-filter_complex", sides, folder / "call.wav"], check=True)
    shutil.copy(folder / "talk.mp4", folder / "videos")
    return folder


def run(block, folder, pool=None, gateway=None):
    language, code = block
    variables = {name: value for name, value in os.environ.items() if not re.match("WHISPERQ_|(?i:.*_proxy)", name)}
    variables["PATH"] = os.pathsep.join([str(BINARY.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    if pool:
        variables["WHISPERQ_NATS__URL"] = pool.url
        code = code.replace("nats://127.0.0.1:4222", pool.url).replace("127.0.0.1:8000", gateway.url.partition("//")[2])
    else:
        variables |= {"WHISPERQ_MODEL__NAME": "openai/whisper-tiny", "WHISPERQ_AUDIO__VOICE_MODEL": voice_model()}
        variables["WHISPERQ_SPEAKERS__MODELS"] = speaker_models()
    program = [sys.executable] if language == "python" else ["bash", "-e", "-o", "pipefail"]
    done = subprocess.run(
        [*program, "-c", code], cwd=folder, env=variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    return done.stdout


def test_without_a_server(folder):
    run(*recipe("Subtitles for a folder of videos"), folder)
    assert all("windy" in (folder / "videos" / name).read_text() for name in ("talk.srt", "talk.vtt"))
    agent, caller = run(*recipe("Two-sided call recordings"), folder).split("\n\n")
    assert words(agent) == "agent " + WEATHER and caller.startswith("Caller:") and "platform" in caller
    for person, name in [("dialogue", "meeting"), ("ann", "ann"), ("john", "john")]:
        shutil.copy(FIXTURES / f"speakers/{person}.opus", folder / f"{name}.ogg")
    for block in recipe("From a meeting to minutes"):
        run(block, folder)
    minutes = (folder / "minutes.md").read_text()
    assert re.search(r"- Ann, \d+%\n- John, \d+%", minutes) and "**John** (00:00:0" in minutes


def test_the_first_screen_and_the_pages_for_python(folder, pool):
    def page(name, language):
        found = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)
        return [block for block in found if block[0] == language]

    command, python = (run(block, folder) for block in blocks("README.md", "Transcribe a file"))
    assert command == python and command.startswith("A: Hello")
    pool.worker()
    place = (folder, pool, pool.gateway())
    for block in page("python.md", "python") + page("migrating.md", "python"):
        assert "windy" in run(block, *(place if "connect(" in block[1] else [folder]))
    assert run(page("gateway.md", "python")[0], *place).count("windy") == 2
    assert words(run(*blocks("docs/live.md", "OpenAI's Realtime API"), *place)) == WEATHER
    assert "windy" in run(page("jobs.md", "sh")[0], *place) and "36000" in run(page("keys.md", "sh")[0], folder)


def test_with_a_pool(folder, pool):
    pool.worker()
    place = (folder, pool, pool.gateway())
    _, shell, python = blocks("README.md", "Run a pool")
    hello = run(python, *place).strip()
    assert hello and run(shell, *place).count(hello) == 2
    for heading in ("Voice notes for a chat bot", "Live captions", "Replacing OpenAI's API"):
        assert words(run(*recipe(heading), *place)) == WEATHER, heading

    submit, collect, delete = recipe("A backlog of 10,000 files")
    run(submit, *place)
    run(collect, *place)
    assert words((folder / "transcripts/weather.txt").read_text()) == WEATHER
    assert run(delete, *place).count("deleted") == 2
    assert run(("sh", "whisperq jobs list --json"), *place) == "[]\n"
