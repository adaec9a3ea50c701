//! `POST /v1/jobs`
//!
//! The audio is uploaded, then the record is written, and then the job is queued. The answer comes after all three. If the
//! gateway dies in between, the same `Idempotency-Key` finds the record and queues its job.

use std::io::Seek;

use axum::extract::{Extension, Request};
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use reqwest::Url;
use schemars::JsonSchema;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use tokio::fs::File;
use tokio::io::AsyncSeekExt;
use tokio::sync::Semaphore;
use whisperq_audio::{Limits, Recording, Sound, Track};
use whisperq_client::JobState;
use whisperq_protocol::{Encoding, Error, Options, Subtitles, Task, names, request};

use super::{no_jobs, store};
use crate::gateway::common::urls::{self, UrlFault};
use crate::gateway::common::{Call, Failure, annotated, json, json_limit};
use crate::gateway::openai::form::{Form, Format, ResponseOptions};
use crate::gateway::openai::known;
use crate::gateway::store::{Count, Job, Record, Store, job_id};

const MAX_METADATA_BYTES: usize = 4096;
const MAX_JSON_BYTES: usize = known::MAX_BYTES + (1 << 20);

/// What a job takes besides the form's fields.
#[derive(JsonSchema)]
pub struct Extra {
    /// In place of `file`. It must be under `gateway.allow_urls`, and is fetched before the answer.
    #[schemars(with = "Option<String>")]
    url: Option<Url>,
    /// Gets a signed POST when the job has ended. It must be under `gateway.allow_urls`.
    callback_url: Option<String>,
    /// Up to 4 KiB, which come back with the job. In a form, it is JSON.
    metadata: Option<Map<String, Value>>,
}

enum Source {
    File(File),
    Url(Url),
}

pub async fn submit(Extension(call): Extension<Call>, request: Request) -> Result<Response, Failure> {
    let store = store(&call).await?;
    store.consumer().await.map_err(no_jobs)?;
    let idempotency_key =
        request.headers().get("idempotency-key").map(|key| key.as_bytes().escape_ascii().to_string());
    let idempotency_key = idempotency_key.filter(|key| !key.is_empty());
    let id = job_id(&call.key.name, &idempotency_key.clone().unwrap_or_else(names::new_id));
    // A job that is sent again is answered even at the daily limit.
    if let Err(refusal) = call.check_allowance().await
        && (idempotency_key.is_none() || store.jobs.record(&id).await?.is_none())
    {
        return Err(refusal);
    }

    let mut form = Form::with_extra(&["url", "callback_url", "metadata"]);
    call.upload.in_time(read(&call, &mut form, request)).await?;
    let Extra { url, callback_url, metadata } = Extra::read(&call, &form)?;
    let mut source = match (form.file.take(), url) {
        (Some(file), None) => Source::File(file),
        (None, Some(url)) => Source::Url(url),
        _ => return Err(Failure::bad_request(Some("file"), "give the audio either in `file` or as `url`")),
    };
    let mut options = options(&mut form);
    let mut record = Record::new(id, &call.key.name);
    record.callback_url = callback_url;
    record.metadata = metadata;
    record.lists_languages = form.response.lists_languages;
    if idempotency_key.is_some() {
        record.request_sha256 = Some(fingerprint(&mut source, &options, &record).await?);
    }
    // Each key has one job at a time that need not wait for the others' backlogs.
    let goes_first = call.gateway.keys.has_several() && !store.jobs.is_waiting(&record.key).await?;
    form.warnings.extend(call.set_priority(&mut options, !goes_first)?);

    let job = queue(&call, store, record, source, options).await?;
    if goes_first && job.state == JobState::Queued {
        store.jobs.admin.expedite(&job.id).await;
    }
    call.line.facts.lock().job = Some(job.id.clone());
    let location = [(header::LOCATION, format!("/v1/jobs/{}", job.id))];
    Ok(annotated((StatusCode::ACCEPTED, location, json(&job)).into_response(), &form.warnings))
}

/// Anything but a multipart form is taken for JSON, which is often sent without its type.
async fn read(call: &Call, form: &mut Form, request: Request) -> Result<(), Failure> {
    let kind = request.headers().get(header::CONTENT_TYPE).and_then(|kind| kind.as_bytes().get(..10));
    if kind.is_some_and(|kind| kind.eq_ignore_ascii_case(b"multipart/")) {
        return form.read(&call.upload, request).await;
    }
    let expected = "send multipart/form-data with the audio as `file`, or a JSON object with `url`";
    let body = axum::body::to_bytes(request.into_body(), MAX_JSON_BYTES).await;
    let body = body.map_err(|_| {
        Error::too_large(format!("the body is cut off, or has over {MAX_JSON_BYTES} bytes; {expected}"))
    })?;
    let text = request::without_mark(&body);
    if text.starts_with(b"{") {
        json_limit::check(text)?;
    }
    let fields: Map<String, Value> = serde_json::from_slice(text).map_err(|error| {
        Failure::bad_request(
            None,
            format!("{expected}; see line {}, column {}", error.line(), error.column()),
        )
    })?;
    // A list would be taken apart as a form's is.
    if fields.get("metadata").is_some_and(Value::is_array) {
        return Err(wrong_metadata());
    }
    form.read_fields(fields)
}

fn wrong_metadata() -> Failure {
    Failure::bad_request(Some("metadata"), "`metadata` must be a JSON object")
}

impl Extra {
    fn read(call: &Call, form: &Form) -> Result<Self, Failure> {
        let url = |name| {
            form.extra[name]
                .as_deref()
                .map(|url| call.gateway.urls.check(url).map_err(|fault| refusal(name, fault)))
                .transpose()
        };
        let metadata = form.extra["metadata"].as_deref();
        if let Some(size) = metadata.map(str::len).filter(|size| *size > MAX_METADATA_BYTES) {
            return Err(Error::too_large(format!(
                "`metadata` has {size} bytes and the limit is {MAX_METADATA_BYTES}"
            ))
            .into());
        }
        if form.extra["callback_url"].is_some() && call.gateway.signing_key.is_none() {
            return Err(Failure::bad_request(
                Some("callback_url"),
                "`callback_url` needs the setting gateway.callback_secret",
            ));
        }
        Ok(Self {
            url: url("url")?,
            callback_url: url("callback_url")?.map(String::from),
            metadata: metadata.map(serde_json::from_str).transpose().map_err(|_| wrong_metadata())?,
        })
    }
}

fn refusal(field: &'static str, fault: UrlFault) -> Failure {
    let (code, what) = match fault {
        UrlFault::NotAllowed(_) => ("url_not_allowed", "is not allowed"),
        UrlFault::Failed(_) => ("download_failed", "cannot be fetched"),
    };
    Failure::bad_request(Some(field), format!("`{field}` {what}: {fault}")).with_code(code)
}

/// The result may be asked for in any format, so it gets all that they need.
fn options(form: &mut Form) -> Options {
    let ResponseOptions { stream, response_format, subtitles, .. } = &form.response;
    // `diarized_json` is not ignored, since it finds speakers.
    let wants_format = !matches!(response_format, None | Some(Format::VerboseJson | Format::DiarizedJson));
    if *stream || wants_format || form.response.has_logprobs() || !subtitles.is_empty() {
        form.warn("`stream`, `response_format`, `include` and `subtitles` were ignored; all but the first go in the query of the job's result".into());
    }
    let mut options = form.options(Task::Transcribe);
    options.return_timestamps = Some(true);
    options.word_timestamps = Some(true);
    options.statistics = Some(true);
    options.subtitles = Some(Subtitles::Vtt);
    options
}

/// The order of the fields does not count.
async fn fingerprint(source: &mut Source, options: &Options, record: &Record) -> Result<String, Failure> {
    let mut fields =
        serde_json::json!([options.parameters, options.speakers, record.callback_url, record.metadata]);
    fields.sort_all_objects();
    let mut hash = Sha256::new()
        .chain_update(fields.to_string())
        .chain_update(Encoding::MessagePack.encode(&options.known_speakers));
    match source {
        Source::Url(url) => hash.update(url.as_str()),
        Source::File(file) => {
            let mut file = file.try_clone().await?.into_std().await;
            let hashing = tokio::task::spawn_blocking(move || {
                std::io::copy(&mut file, &mut hash).and_then(|_| file.rewind()).map(|()| hash)
            });
            hash = hashing.await.map_err(std::io::Error::from)??;
        }
    }
    Ok(format!("{:x}", hash.finalize()))
}

async fn queue(
    call: &Call,
    store: &Store,
    mut record: Record,
    source: Source,
    mut options: Options,
) -> Result<Job, Failure> {
    if record.request_sha256.is_some()
        && let Some(earlier) = store.jobs.record(&record.id).await?
    {
        let job = store.jobs.job(&earlier).await?;
        if job.is_none() && store.jobs.is_counted(&earlier).await? {
            store.jobs.forget(&earlier).await?;
        } else {
            check_same(&earlier, &record)?;
            match job {
                Some(job) => return Ok(job),
                None => record = earlier,
            }
        }
        call.check_allowance().await?;
    }
    let mut file = match source {
        Source::File(file) => file,
        Source::Url(url) => download(call, url).await?,
    };
    if record.revision == 0 && call.key.limits.audio_seconds_per_day.is_some() {
        record.expected_s = expected_seconds(&mut file).await?;
    }
    let _span = call.sending(&call.gateway.job_subject, &mut options);
    options.id = Some(record.id.clone());
    // The server then drops a second copy, if an earlier try has not died after all.
    options.headers.push(("Nats-Msg-Id".into(), record.nonce.clone()));
    let staged = store.client.stage(file, &options).await?;
    let is_new = record.revision == 0;
    if is_new && !store.jobs.create(&mut record).await? {
        return twin(store, &record).await;
    }
    let published = store.client.publish(staged).await;
    // The server's answer may be to an earlier try's copy, and a job may be stored without an answer.
    let job = if is_new && published.is_ok() {
        Some(record.job(JobState::Queued))
    } else {
        store.jobs.job(&record).await?
    };
    let Some(job) = job else {
        // Another try with the same key may be about to queue it.
        if published.is_ok() || record.request_sha256.is_none() {
            store.jobs.forget(&record).await?;
        }
        return Err(published
            .map_or_else(Failure::from, |_| Failure::unavailable("the job was not stored; send it again")));
    };
    // An earlier try may have added them too. Too many are released again, and too few would not be noticed.
    if record.expected_s > 0.0 {
        call.gateway.meter.add(&record.key, Count { queued_seconds: record.expected_s, ..Count::default() });
        call.store_usage().await;
    }
    Ok(job)
}

/// 0 for a format that needs ffmpeg.
async fn expected_seconds(file: &mut File) -> std::io::Result<f64> {
    static PROBES: Semaphore = Semaphore::const_new(2);
    let _turn = PROBES.acquire().await;
    let sound = Sound::File(file.try_clone().await?.into_std().await.into());
    let probe = move || {
        Recording::open(&sound, Track::default(), false, &Limits::GENEROUS, None)
            .map_or(0.0, |it| it.duration())
    };
    let seconds = tokio::task::spawn_blocking(probe).await.unwrap_or(0.0);
    file.rewind().await.map(|_| seconds)
}

/// The job of another request with the same `Idempotency-Key`, which is queuing it at this moment.
async fn twin(store: &Store, record: &Record) -> Result<Job, Failure> {
    for _ in 0..40 {
        if let Some(other) = store.jobs.record(&record.id).await? {
            check_same(&other, record)?;
            if let Some(job) = store.jobs.job(&other).await? {
                return Ok(job);
            }
        }
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    Err(Failure::unavailable(
        "another request with this Idempotency-Key has not stored its job; send it again",
    ))
}

fn check_same(earlier: &Record, record: &Record) -> Result<(), Failure> {
    let message = "this Idempotency-Key was used for another request";
    let is_same = earlier.key == record.key && earlier.request_sha256 == record.request_sha256;
    is_same.then_some(()).ok_or_else(|| Failure::new(StatusCode::CONFLICT, "idempotency_conflict", message))
}

async fn download(call: &Call, url: Url) -> Result<File, Failure> {
    let fetching = async {
        let response = call.gateway.urls.send(Method::GET, url, |request| request).await;
        let response = response.map_err(|fault| refusal("url", fault))?;
        call.upload.limits.check_file(response.content_length().unwrap_or(0))?;
        let content = stream::try_unfold(response, |mut response| async {
            let chunk = response.chunk().await.map_err(|error| refusal("url", urls::failure(error)))?;
            Ok(chunk.map(|chunk| (chunk, response)))
        });
        call.upload.spool(content).await
    };
    let late = |setting: &str| {
        Failure::new(
            StatusCode::GATEWAY_TIMEOUT,
            "timeout",
            format!("`url` was too slow for gateway.{setting}"),
        )
    };
    match tokio::time::timeout(call.gateway.settings.timeout, call.upload.in_time(fetching)).await {
        Ok(Err(failure)) if failure.status == StatusCode::REQUEST_TIMEOUT => Err(late("upload_timeout_s")),
        outcome => outcome.map_err(|_| late("timeout_s"))?,
    }
}
