//! Durable jobs over HTTP. `submit` queues them, `results` follows their ends and `callback` tells their callers.

mod callback;
mod results;
mod submit;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Extension, Path};
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use futures_util::{StreamExt, TryStreamExt, future};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};
use whisperq_client::{JobState, NO_JOBS};
use whisperq_protocol::field::Field;
use whisperq_protocol::value::Value;
use whisperq_protocol::{Answer, Task, quoted};

use super::common::slots::Claim;
use super::common::{Call, Failure, annotated, json, parameter, query};
use super::openai::form::{Form, Format, without_index};
use super::openai::transcript;
use super::store::{Job, Record, Store};
pub use results::follow_results;
pub use submit::{Extra, submit};

/// A longer `wait` counts as this.
const MAX_WAIT_S: f64 = 300.0;
const FIRST_POLL: Duration = Duration::from_millis(20);
const LONGEST_POLL: Duration = Duration::from_millis(500);
/// Each of a key's waiting requests adds this to their pauses, so that together they look at most 500 times a second.
const POLL_PER_WAITER: Duration = Duration::from_millis(2);
const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 1000;
const READS_AT_ONCE: usize = 16;

/// A long transcript takes tens of megabytes while it is read.
static RESULT_READERS: Semaphore = Semaphore::const_new(4);

#[derive(Serialize, JsonSchema)]
pub struct JobList {
    /// The newest first.
    data: Vec<Job>,
    /// For more, give the last one's id as `after`.
    has_more: bool,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "DeletedJob")]
pub struct Deleted {
    id: String,
    deleted: bool,
}

pub async fn show(
    Extension(call): Extension<Call>,
    Path(id): Path<String>,
    uri: Uri,
) -> Result<Response, Failure> {
    let wait = parameter(&uri, "wait")
        .map(|text| Field { name: "wait", value: &Value::Text(text) }.number(0.0..=f64::MAX));
    let until = Instant::now() + Duration::from_secs_f64(wait.transpose()?.unwrap_or(0.0).min(MAX_WAIT_S));
    let (store, record) = find(&call, &id).await?;
    let mut job = store.jobs.job(&record).await?.ok_or_else(unknown)?;
    let waiters = &call.gateway.waiters;
    let _waiting = waiters.try_take(&record.key, Claim::default());
    let mut pause = FIRST_POLL;
    while !job.has_ended() && Instant::now() < until && !call.gateway.stop.is_cancelled() {
        let next = Instant::now() + pause.max(POLL_PER_WAITER * waiters.held_by(&record.key) as u32);
        call.gateway.stop.run_until_cancelled(sleep_until(next.min(until))).await;
        pause = pause.mul_f64(1.5).min(LONGEST_POLL);
        // Looking at a queued job reads all of it.
        if Instant::now() >= until
            || store.jobs.admin.has_result(&id).await?
            || store.jobs.record(&id).await?.is_none()
        {
            job = store.jobs.job(&record).await?.ok_or_else(unknown)?;
        }
    }
    // So that a caller who has seen its job end finds it in its usage. A failure is left to `results`.
    let _ = store.jobs.count(&record, &job, &store.usage).await;
    Ok(annotated(json(&job), ignored(&uri, &["wait"]).as_slice()))
}

pub async fn result(
    Extension(call): Extension<Call>,
    Path(id): Path<String>,
    uri: Uri,
) -> Result<Response, Failure> {
    let mut form = Form::default();
    form.response.response_format = Some(Format::VerboseJson);
    let own = ["response_format", "include", "subtitles", "timestamp_granularities"];
    let fields = query(&uri).filter(|(name, _)| own.contains(&without_index(name)));
    form.read_fields(fields.map(|(name, value)| (name.into(), value.into())))?;
    form.check_response()?;
    form.warnings.extend(ignored(&uri, &own));
    let (store, record) = find(&call, &id).await?;
    form.response.lists_languages = record.lists_languages;
    let _turn = RESULT_READERS.acquire().await;
    let mut reply = match store.jobs.answer(&record).await?.ok_or_else(unknown)? {
        Some(Answer::Reply(reply)) => reply,
        Some(Answer::Failure(failure)) => return Err(failure.error.into()),
        _ => {
            return Err(Failure::new(
                StatusCode::CONFLICT,
                "job_not_ended",
                "the job has not ended; GET it with ?wait=30 first",
            ));
        }
    };
    if form.response.format() == Format::DiarizedJson && reply.turns.is_none() {
        form.warn("the segments have no speakers, because the job did not ask for `speakers`".into());
    }
    reply.warnings.extend(form.warnings);
    Ok(transcript(&reply, Task::Transcribe, &form.response))
}

pub async fn list(Extension(call): Extension<Call>, uri: Uri) -> Result<Response, Failure> {
    let text = |name| parameter(&uri, name).map(Value::Text);
    let limit = text("limit").map(|value| Field { name: "limit", value: &value }.whole(1..=MAX_LIMIT));
    let limit = limit.transpose()?.unwrap_or(DEFAULT_LIMIT);
    let states = [JobState::Queued, JobState::Running, JobState::Done, JobState::Failed]
        .map(|state| (state.name(), state));
    let state =
        text("state").map(|value| Field { name: "state", value: &value }.choice(&states)).transpose()?;
    let store = store(&call).await?;
    let before = match parameter(&uri, "after") {
        Some(id) => {
            own_record(&call, store, &id)
                .await?
                .ok_or_else(|| {
                    Failure::bad_request(Some("after"), "`after` must be the id of a job that still exists; if you have deleted a page's jobs, leave it out")
                })?
                .revision
        }
        None => u64::MAX,
    };
    let look = |record: Record| async move { store.jobs.job(&record).await };
    let jobs = store.jobs.newest_first(&call.key.name, before).map_ok(look).try_buffered(READS_AT_ONCE);
    let wanted =
        jobs.try_filter_map(|job| future::ok(job.filter(|job| state.is_none_or(|state| job.state == state))));
    let mut data: Vec<Job> = pin!(wanted.take(limit + 1)).try_collect().await?;
    let has_more = data.len() > limit;
    data.truncate(limit);
    Ok(annotated(json(&JobList { data, has_more }), ignored(&uri, &["state", "limit", "after"]).as_slice()))
}

pub async fn delete(Extension(call): Extension<Call>, Path(id): Path<String>) -> Result<Response, Failure> {
    let (store, record) = find(&call, &id).await?;
    // A caller that leaves must not cut it short.
    let own = store.clone();
    let deleting = call.gateway.tasks.spawn(async move { own.jobs.delete(&record, &own.usage).await });
    let existed = deleting.await.map_err(Failure::unavailable)??;
    existed.then(|| json(&Deleted { id, deleted: true })).ok_or_else(unknown)
}

/// A warning, if the query has a parameter that is not `known`.
fn ignored(uri: &Uri, known: &[&str]) -> Option<String> {
    let (name, _) = query(uri).find(|(name, _)| !known.contains(&without_index(name)))?;
    Some(format!("the parameter {} was ignored; this route takes {}", quoted(&name), known.join(", ")))
}

async fn store(call: &Call) -> Result<&Arc<Store>, Failure> {
    let local = || {
        Failure::new(
            StatusCode::NOT_IMPLEMENTED,
            "not_implemented",
            "jobs need a pool, and this gateway runs with --local",
        )
    };
    let store = call.gateway.store.as_ref().ok_or_else(local)?;
    store.client.check_connection()?;
    if !store.has_buckets().await {
        store.consumer().await.map_err(no_jobs)?;
    }
    Ok(store)
}

fn no_jobs(cause: anyhow::Error) -> Failure {
    let permissions = "the permissions of `gateway` in config/nats-server.conf";
    Failure::unavailable(format!("{NO_JOBS}, and {permissions} ({cause:#})")).with_code("no_jobs")
}

async fn own_record(call: &Call, store: &Store, id: &str) -> Result<Option<Record>, Failure> {
    Ok(store.jobs.record(id).await?.filter(|record| record.key == call.key.name))
}

async fn find<'a>(call: &'a Call, id: &str) -> Result<(&'a Arc<Store>, Record), Failure> {
    let store = store(call).await?;
    let record = own_record(call, store, id).await?.ok_or_else(unknown)?;
    call.line.facts.lock().job = Some(record.id.clone());
    Ok((store, record))
}

fn unknown() -> Failure {
    Failure::new(StatusCode::NOT_FOUND, "job_not_found", "there is no such job, or its result has expired")
}
