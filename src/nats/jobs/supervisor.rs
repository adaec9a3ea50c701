//! Checks the storage at intervals, and pulls jobs once it is there.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::sync::oneshot;

use super::Jobs;
use super::storage::{PrepareError, Queue, Storage};
use crate::nats::Executor;
use crate::settings;
use crate::telemetry::METRICS;

const RETRY: Duration = Duration::from_secs(1);
/// How often the streams and buckets are checked, and a server without JetStream is asked again.
const RECHECK: Duration = Duration::from_secs(10);
const NO_JETSTREAM_REMEDY: &str = "start it with -js, or on a leaf node check nats.jetstream_domain";

/// Runs until the worker stops. The receiver gets a value when the storage is ready, or JetStream is found absent.
pub fn supervise(
    executor: Arc<Executor>,
    settings: &settings::Jobs,
    max_depth: usize,
) -> oneshot::Receiver<Result<()>> {
    let (sender, first_outcome) = oneshot::channel();
    executor.shutdown.tasks.clone().spawn(run(executor, settings.clone(), max_depth, sender));
    first_outcome
}

async fn run(
    executor: Arc<Executor>,
    settings: settings::Jobs,
    max_depth: usize,
    first_outcome: oneshot::Sender<Result<()>>,
) {
    let stop = &executor.shutdown.stop;
    let storage = Storage { executor: &executor, settings: &settings };
    let mut first_outcome = Some(first_outcome);
    let mut report = |outcome: Result<()>| first_outcome.take().map(|sender| sender.send(outcome));
    let mut last_warning = String::new();
    let mut serving: Option<(Arc<Jobs>, Queue)> = None;
    while !stop.is_cancelled() {
        // Jobs are pulled during the check, since most do not need the bucket that may be in trouble.
        let pulling = async {
            let (jobs, queue) = serving.as_ref()?;
            Some(jobs.pull(queue, if last_warning.is_empty() { RECHECK } else { RETRY }).await)
        };
        let preparing = stop.run_until_cancelled(storage.prepare(serving.is_none()));
        let (pulled, Some(prepared)) = tokio::join!(pulling, preparing) else { return };
        let pause = match prepared {
            Ok(Some(queue)) => {
                last_warning.clear();
                let waiting = queue.consumer.cached_info().num_pending;
                METRICS.jobs_waiting.record(waiting, &[]);
                METRICS
                    .job_backlog
                    .record(executor.pipeline.runner.time_for_jobs(waiting as usize).as_secs_f64(), &[]);
                let jobs = match serving.take() {
                    Some((jobs, _)) => Ok(jobs),
                    None => Jobs::start(executor.clone(), &settings, max_depth).await,
                };
                serving = jobs.ok().map(|jobs| (jobs, queue));
                report(Ok(()));
                if pulled.is_some() { RETRY / 10 } else { Duration::ZERO }
            }
            Ok(None) => {
                last_warning.clear();
                report(Ok(()));
                RECHECK
            }
            Err(PrepareError::Absent) => {
                let text = format!(
                    "the NATS server has no JetStream, so durable jobs and objects are off; {NO_JETSTREAM_REMEDY}"
                );
                if std::mem::replace(&mut last_warning, text.clone()) != text {
                    tracing::warn!("{text}");
                }
                report(Err(anyhow!(
                    "jobs.enabled is true, but the NATS server has no JetStream; {NO_JETSTREAM_REMEDY}"
                )));
                if serving.is_some() { RETRY } else { RECHECK }
            }
            Err(PrepareError::Failed(error)) => {
                let text = format!("{error:#}");
                if std::mem::replace(&mut last_warning, text.clone()) != text {
                    tracing::warn!(cause = text, "cannot prepare JetStream; trying again");
                }
                RETRY
            }
        };
        if pulled != Some(true) {
            stop.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
    }
}
