"""The gateway's page, in headless Chromium whose microphone plays a file."""

import json
import shutil

import pytest
from conftest import FIXTURES, WEATHER, eventually, needs_nats, words
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=120_000)
SPEECH = (FIXTURES / "weather.wav").read_bytes()
LONG = SPEECH[: SPEECH.index(b"data") + 4] + b"\xff" * 4 + SPEECH[SPEECH.index(b"data") + 8 :] + bytes(21_000_000)
MARKUP = '<img src=x onerror="window.ran=1"> <b>&amp;</b>'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    # The file is played in a loop, so it ends in a long pause.
    sound = tmp_path_factory.mktemp("microphone") / "sound.wav"
    samples = SPEECH[SPEECH.index(b"data") + 8 :]
    samples = bytes(32_000) + samples + bytes(32_000 * 120)
    size = len(samples)
    sound.write_bytes(
        b"RIFF" + (size + 36).to_bytes(4, "little") + SPEECH[8:36] + b"data" + size.to_bytes(4, "little") + samples
    )
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={sound}"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser):
    """Fails the test if a script fails, or if the page asks anything of another host."""
    page, faults = browser.new_context().new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
    yield page
    page.context.close()
    assert not faults


def choose(page, name, content):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a file").click()
    chooser.value.set_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})


def download(page, label):
    with page.expect_download() as started:
        page.get_by_role("link", name=label).click()
    return started.value.suggested_filename, started.value.path().read_text()


def spoken(page):
    expect(page.locator("#legend")).to_be_visible()
    return words(" ".join(page.locator(".word").all_inner_texts()))


def test_a_dropped_file_can_be_played_by_word_and_downloaded(pool, page):
    pool.worker()
    page.goto(pool.gateway().url)
    expect(page.locator("#workers")).to_contain_text("openai/whisper-tiny")

    files = page.evaluate_handle(
        """(bytes) => {
            const files = new DataTransfer();
            files.items.add(new File([new Uint8Array(bytes)], "weather.wav"));
            return files;
        }""",
        list(SPEECH),
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": files})
    assert spoken(page) == WEATHER
    word = page.locator(".word", has_text="windy")
    page.evaluate("player.addEventListener('seeked', () => { window.sought = player.currentTime })")
    word.click()
    page.wait_for_function("() => window.sought && player.played.length")
    assert page.evaluate("player.played.start(0)") == pytest.approx(float(word.get_attribute("data-start")), abs=0.05)

    name, text = download(page, "Text")
    assert (name, words(text)) == ("weather.txt", WEATHER)
    assert download(page, "SRT")[1].startswith("1\n00:00:00,")
    assert download(page, "WebVTT")[1].startswith("WEBVTT\n\n00:00:00.")
    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    choose(page, "notes.mp3", b"This is no audio.")
    expect(page.locator("#error")).to_contain_text("not audio")
    expect(page.locator(".word")).to_have_count(0)
    expect(page.get_by_role("link", name="SRT")).to_be_hidden()


def test_the_key_is_asked_for_and_the_microphone_gives_text_before_it_stops(pool, page):
    pool.worker()
    page.goto(pool.gateway("gateway.key=sesame").url)
    choose(page, "weather.wav", SPEECH)
    expect(page.locator("#error")).to_contain_text("key")
    for key in ["sesam", "sésame→", " sesame "]:
        page.get_by_label("needs its key").fill(key)
        with page.expect_response("**/workers"):
            page.get_by_role("button", name="Use key").click()
        if "sesame" not in key:
            expect(page.locator("#key-error")).to_have_text("That key is wrong.")
    assert spoken(page) == WEATHER

    page.context.grant_permissions([])
    page.get_by_role("button", name="Use the microphone").click()
    expect(page.locator("#error")).to_contain_text("not allowed to use the microphone")
    page.context.grant_permissions(["microphone"])
    page.get_by_role("button", name="Use the microphone").click()
    expect(page.locator("#transcript")).to_contain_text("tomorrow")
    page.get_by_role("button", name="Stop recording").click()
    assert "weather will be cold" in spoken(page)
    assert download(page, "SRT")[0] == "recording.srt"


@needs_nats
def test_a_recording_outlasts_a_pool_without_workers(pool, page):
    page.context.grant_permissions(["microphone"])
    page.goto(pool.gateway().url)
    expect(page.locator("#pool-summary")).to_contain_text("No worker is running")
    page.get_by_role("button", name="Use the microphone").click()
    expect(page.locator("#warnings")).to_contain_text("The recording goes on")
    page.wait_for_timeout(6000)
    page.get_by_role("button", name="Stop recording").click()
    expect(page.locator("#error")).to_contain_text("No worker")
    expect(page.get_by_role("link", name="Audio")).to_be_visible()
    pool.worker()
    expect(page.locator("#workers")).to_contain_text("openai/whisper-tiny")
    page.get_by_role("button", name="Run again").click()
    assert "weather" in spoken(page)


def test_markup_stays_text_and_doubt_is_marked(pool, page):
    """No model says markup, so the gateway's answer is written here."""
    pieces = [*MARKUP.split(), "你好", "世界"]
    text = MARKUP + " 你好世界"
    done = {
        "type": "transcript.text.done",
        "text": text,
        "language": MARKUP,
        "duration": 9,
        "segments": [{"start": 0, "end": 6, "text": " " + text}],
        "words": [
            {"word": word, "start": at, "end": at + 1, "probability": 0.9 - at / 9} for at, word in enumerate(pieces)
        ],
        "skipped": [{"start": 6, "end": 9, "reason": "doubtful", "text": MARKUP}],
        "warnings": [MARKUP],
        "paragraphs": [{"start": 0, "end": 6, "text": text}],
        "vtt": "",
    }
    events = "".join(
        f"data: {json.dumps(event)}\n\n" for event in [{"type": "transcript.text.delta", "delta": text}, done]
    )
    page.route("**/transcriptions", lambda route: route.fulfill(body=events, content_type="text/event-stream"))
    page.goto(pool.gateway().url)
    choose(page, "<i>a.wav", SPEECH)
    expect(page.locator(".line p").first).to_have_text(text)
    expect(page.locator(".word.doubtful")).to_have_text(["你好", "世界"])
    expect(page.locator(".skipped")).to_contain_text(MARKUP)
    expect(page.locator("#warnings")).to_contain_text(MARKUP)
    expect(page.locator("#name")).to_have_text("<i>a.wav")
    assert page.locator("main :is(img, b, i)").count() == 0 and page.evaluate("window.ran") is None
    assert download(page, "Text")[1] == text + "\n"


def test_speakers_are_shown_and_names_and_corrections_reach_the_downloads(pool, page):
    pool.worker()
    page.goto(pool.gateway().url)
    page.get_by_label("Tell the speakers apart").check()
    choose(page, "dialogue.opus", (FIXTURES / "speakers/dialogue.opus").read_bytes())
    expect(page.locator(".speaker")).to_have_text(["A", "B", "A", "B"])
    colours = page.locator(".speaker").evaluate_all("(tags) => tags.map((tag) => getComputedStyle(tag).color)")
    assert colours[0] == colours[2] != colours[1]
    page.locator(".speaker").first.click()
    page.keyboard.type("<i>Ann\n")
    expect(page.locator(".speaker")).to_have_text(["<i>Ann", "B", "<i>Ann", "B"])
    page.locator(".word", has_text="printed").dblclick()
    page.keyboard.type("R&D's\n")
    text, srt, vtt = (download(page, name)[1] for name in ("Text", "SRT", "WebVTT"))
    assert text.startswith("<i>Ann: Good") and "\n\nB: " in text and "R&D's copies" in text
    assert "\n<\u2060i>Ann: Good" in srt and "R&D's" in srt and "printed" not in srt
    assert "\n<v &lt;i&gt;Ann>Good" in vtt and "R&amp;D's" in vtt


@needs_nats
def test_a_long_file_goes_as_a_job_that_outlasts_a_reload(pool, page):
    pool.worker().stop()
    page.goto(pool.gateway("gateway.max_upload_bytes=1MB").url)
    choose(page, "long.wav", LONG)
    expect(page.locator("#status")).to_contain_text("Waiting for a worker")
    page.reload()
    expect(page.locator("#status")).to_contain_text("Waiting for a worker")
    pool.worker()
    expect(page.locator(".word", has_text="windy")).to_be_visible()
    assert download(page, "SRT")[0] == "long.srt" and len(json.loads(pool.run("jobs", "list", "--json"))) == 1
    choose(page, "weather.wav", SPEECH)
    assert spoken(page) == WEATHER
    eventually(lambda: pool.run("jobs", "list", "--json") == "[]\n")
