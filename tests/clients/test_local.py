"""`gateway --local` under the gateway's own client tests."""

import pytest
import test_asr
import test_form
import test_gateway
import test_guards
import test_live
import test_page
import test_speakers
from conftest import Pool, eventually
from service import Api
from test_page import browser, page  # noqa: F401


class Local(Pool):
    """A gateway takes the settings of the worker that a test has asked for, and there is no server."""

    def __init__(self, folder):
        self.folder, self.processes, self.url, self.settings = folder, [], "nats://127.0.0.1:1", []

    def worker(self, *settings):
        self.settings = settings
        return self

    def metric(self, name):
        return self.processes[-1].metric(name)

    def gateway(self, *settings):
        gateway = self.whisperq("gateway", [*self.settings, *settings], {}, "--local")
        gateway.logs("listening for HTTP")
        return gateway


@pytest.fixture
def local(tmp_path):
    local = Local(tmp_path)
    yield local
    for process in local.processes:
        process.kill()


@pytest.mark.parametrize(
    "test",
    [
        test_asr.test_bare_samples_give_subtitles_and_a_language_and_an_error_has_no_body,
        test_form.test_lists_logprobs_and_ignored_fields,
        test_form.test_every_model_that_openai_names_is_taken_and_the_current_ones_list_languages,
        test_form.test_a_refusal_reaches_a_caller_who_is_still_sending,
        test_form.test_cors_lets_in_only_the_origins_that_are_named,
        test_gateway.test_openai_formats_translation_and_models,
        test_gateway.test_a_stopping_gateway_answers_what_it_has_taken,
        test_gateway.test_hugging_face,
        test_guards.test_without_a_key_other_sites_and_names_are_refused,
        test_guards.test_idle_sockets_leave_room_for_uploads_and_have_a_limit_of_their_own,
        test_live.test_a_file_streams_as_its_chunks_finish_and_a_refusal_keeps_its_status,
        test_live.test_realtime_takes_commits_clears_and_new_settings_and_survives_wrong_events,
        test_live.test_deltas_come_before_the_commit_and_the_live_models_detect_no_turns,
        test_speakers.test_diarized_json_its_events_and_known_speakers,
    ],
    ids=lambda test: test.__name__,
)
def test_as_with_a_pool(local, test):
    test(local, *[local.folder][: test.__code__.co_argcount - 1])


def test_the_page(local, page):  # noqa: F811
    test_page.test_the_key_is_asked_for_and_the_microphone_gives_text_before_it_stops(local, page)
    test_page.choose(page, "long.wav", test_page.LONG)
    assert "windy" in eventually(lambda: page.locator("#name").inner_text() == "long.wav" and test_page.spoken(page))


def test_keys_and_usage_work_and_jobs_say_that_they_need_a_pool(local):
    keys, acme = local.keys(acme="--audio-seconds-per-day 1")
    api = Api(local.gateway(keys), acme)
    assert [api.transcribe().status_code for _ in range(2)] == [200, 429] and api.usage()[0] == 1
    assert [api.submit().status_code, api("GET", "/v1/jobs").status_code, api("DELETE", "/v1/jobs/a").status_code] == [
        501
    ] * 3
