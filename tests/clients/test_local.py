"""`gateway --local` under all of the gateway's client tests that need no NATS, and what it does in place of jobs."""

import importlib
import threading
from contextlib import closing, suppress

import pytest
import requests
from conftest import Pool, eventually
from service import SMALL, Api
from test_page import LONG, browser, choose, page, spoken  # noqa: F401

for area in ("asr", "form", "gateway", "guards", "keys", "live", "page", "speakers"):
    items = vars(importlib.import_module("test_" + area)).items()
    globals().update((name, it) for name, it in items if name.startswith("test_") and not hasattr(it, "needs_nats"))


class Local(Pool):
    """A gateway takes the settings of the worker that a test has asked for, and there is no server."""

    has_jobs = False

    def __init__(self, folder):
        self.folder, self.processes, self.url, self.settings = folder, [], "nats://127.0.0.1:1", []

    def worker(self, *settings):
        self.settings = settings
        return self

    @property
    def log(self):
        return self.processes[-1].log

    def metric(self, name):
        return self.processes[-1].metric(name)

    def whisperq(self, command, settings, environment):
        return super().whisperq(command, [*self.settings, *settings], environment, "--local")

    def occupy(self, worker, timeout_ms):
        def send(url):
            with suppress(requests.RequestException):
                requests.post(url, SMALL, headers={"Authorization": "Bearer sesame"}, timeout=timeout_ms / 1000)

        threading.Thread(target=send, args=[self.processes[-1].url], daemon=True).start()
        eventually(lambda: worker.metric("queue_depth") == 1)


@pytest.fixture
def pool(tmp_path):
    with closing(Local(tmp_path)) as local:
        yield local


def test_the_page_sends_a_long_file_as_a_request(pool, page):  # noqa: F811
    page.goto(pool.gateway().url)
    choose(page, "long.wav", LONG)
    assert "windy" in spoken(page)


def test_usage_and_metrics_are_counted_and_jobs_say_that_they_need_a_pool(pool):
    keys, acme = pool.keys(acme="--audio-seconds-per-day 1")
    api = Api(pool.gateway(keys), acme)
    assert [api.transcribe().status_code for _ in range(2)] == [200, 429]
    assert api.usage() == (pool.metric("requests_total"), pytest.approx(pool.metric("audio_seconds_total"), abs=0.01))
    for answer in (api.submit(), api("GET", "/v1/jobs"), api("DELETE", "/v1/jobs/a")):
        assert answer.status_code == 501
