//! One job, from delivery to stored result.

use std::time::Duration;

use anyhow::Result;

use super::job::Job;
use super::ledger::{Attempts, StoredResult, VERSION};
use super::results::errors;
use super::{Jobs, RETRY_DELAY};
use crate::nats::headers::header;
use crate::nats::{Interrupted, lock};
use crate::pipeline::{Answered, UsedObject};
use whisperq_protocol::{Answer, Error, ErrorCode, names, quoted};

/// When the worker stops, jobs have this long. Unlike requests, they lose nothing by moving.
const LAST_CALL: Duration = Duration::from_secs(3);

/// How a turn at a job ends.
enum Turn {
    Result(Box<StoredResult>),
    /// Give the job back, to be delivered after this long.
    Later(Duration),
}

impl Jobs {
    /// `Ok` once a result is stored; otherwise the delay with which to give the job back.
    pub(super) async fn see_through(&self, job: &Job) -> Result<(), Duration> {
        let give_back = |error: anyhow::Error| {
            tracing::warn!(id = job.id, cause = format!("{error:#}"), "cannot begin a job");
            RETRY_DELAY
        };
        let cancellable = self.executor.cancellable.enter_job(&job.id);
        let stored = match self.ledger.results.get::<StoredResult>(&job.key).await.map_err(give_back)? {
            (Some(earlier), _) if self.is_settled_by(job, &earlier).await.map_err(give_back)? => earlier,
            (earlier, revision) => {
                let turn =
                    cancellable.run(self.take_turn(job, earlier)).await.transpose().map_err(give_back)?;
                cancellable.leave();
                match turn
                    .unwrap_or_else(|| self.conclude(job, Answered::failure(&job.id, Error::cancelled())))
                {
                    Turn::Result(mut result) => {
                        if result.request_sha256.is_none() {
                            result.note_kept_audio(
                                self.executor.objects.named(&job.call, job.mark.queued_at_us).await,
                            );
                        }
                        self.store(job, &result, revision).await.ok_or(RETRY_DELAY)?
                    }
                    Turn::Later(delay) => return Err(delay),
                }
            }
        };
        cancellable.leave();
        if stored.mark == job.mark {
            self.executor.objects.delete_used(&stored.audio_objects).await;
            self.notify(job, stored).await;
        }
        Ok(())
    }

    async fn take_turn(&self, job: &Job, earlier: Option<StoredResult>) -> Result<Turn> {
        if let Some(earlier) = earlier
            && let Some(result) = self.reuse(job, earlier).await?
        {
            return Ok(Turn::Result(result.into()));
        }
        if let Some(version) =
            header(job.headers.as_ref(), names::VERSION).filter(|version| version.trim() != "1")
        {
            let message =
                format!("{} is {}, and this worker reads version 1", names::VERSION, quoted(version));
            return Ok(self.conclude(job, Answered::failure(&job.id, Error::bad_request(message))));
        }
        let (attempts, revision) = self.ledger.attempts.get::<Attempts>(&job.key).await?;
        let failed =
            attempts.filter(|attempts| attempts.mark == job.mark).map_or(0, |attempts| attempts.count);
        if failed >= self.settings.max_attempts {
            let mut error = Error::internal(format!(
                "the job was given up after {failed} runs in which its worker crashed or went silent"
            ));
            error.retryable = false;
            return Ok(self.conclude(job, Answered::failure(&job.id, error)));
        }
        self.attempt(job, failed, revision).await
    }

    /// The earlier result, if it was a success for the same request and the same audio.
    async fn reuse(&self, job: &Job, mut earlier: StoredResult) -> Result<Option<StoredResult>> {
        if earlier.request_sha256 != Some(job.fingerprint()) {
            return Ok(None);
        }
        let mut audio_objects = Vec::new();
        for used in &earlier.audio_objects {
            let entry = self.executor.objects.pool.audio.entry(&used.name).await.map_err(Error::from)?;
            // An object that is gone may have been any audio, unless its entry says that it was this.
            match entry.filter(|entry| entry.digest() == used.digest) {
                Some(entry) if !entry.is_deleted || (used.delete_after && used.is(&entry)) => {
                    audio_objects.push(UsedObject::new(&entry, used.delete_after))
                }
                _ => return Ok(None),
            }
        }
        if let Some(object) = earlier.object() {
            // It is stored anew, to last as long as the pointer to it.
            let whole = self
                .executor
                .objects
                .pool
                .replies
                .read(object)
                .await
                .ok()
                .and_then(|body| rmp_serde::from_slice(&body).ok());
            let Some(whole) = whole else { return Ok(None) };
            earlier = whole;
        }
        Ok(Some(StoredResult { mark: job.mark, audio_objects, ..earlier }))
    }

    /// The attempt is on record before it begins, because a crash leaves no time to write it.
    async fn attempt(&self, job: &Job, failed: usize, revision: u64) -> Result<Turn> {
        // Alone, a job that crashes its worker again takes no other with it.
        let company = async {
            if failed == 0 {
                (Some(self.company.read().await), None)
            } else {
                (None, Some(self.company.write().await))
            }
        };
        let Some(_company) = self.shutdown.stop.run_until_cancelled(company).await else {
            return Ok(Turn::Later(RETRY_DELAY));
        };
        let admission = match self.executor.pipeline.admit(&job.call) {
            Ok(admission) => admission,
            Err(busy) => return Ok(later(&busy)),
        };
        let record =
            |count: usize| Attempts { v: VERSION, mark: job.mark, count, worker: self.bus.worker.clone() };
        let revision = self.ledger.record_attempts(&job.key, &record(failed + 1), revision).await?;
        lock(&self.held).insert(job.mark, true);
        let last_call = async {
            self.shutdown.stop.cancelled().await;
            tokio::time::sleep(LAST_CALL).await;
        };
        let outcome = tokio::select! {
            outcome = self.executor.answer(admission, &job.call, job.headers.as_ref()) => outcome,
            () = last_call => Err(self.executor.interruption()),
        };
        let blameless = match outcome {
            Err(Interrupted::Crashed) => return Ok(Turn::Later(RETRY_DELAY)),
            Err(Interrupted::Stopping) => Turn::Later(RETRY_DELAY),
            Ok(mut answered) => match answered.answer.error().filter(|error| error.code == ErrorCode::Busy) {
                Some(busy) => later(busy),
                None if errors(&answered.answer).iter().any(|error| error.code == ErrorCode::Internal)
                    && failed + 1 < self.settings.max_attempts =>
                {
                    return Ok(Turn::Later(RETRY_DELAY * (failed as u32 + 1)));
                }
                None => {
                    give_up(&mut answered.answer);
                    return Ok(self.conclude(job, answered));
                }
            },
        };
        self.ledger.record_attempts(&job.key, &record(failed), revision).await?;
        Ok(blameless)
    }

    fn conclude(&self, job: &Job, answered: Answered) -> Turn {
        let (result, answer) = job.result(answered);
        self.executor.record(&answer, &job.call);
        Turn::Result(result.into())
    }
}

fn later(busy: &Error) -> Turn {
    Turn::Later(
        Duration::from_millis(busy.retry_after_ms.unwrap_or(0)).clamp(RETRY_DELAY / 10, 5 * RETRY_DELAY),
    )
}

/// The job has had its last attempt, so its faults are no longer worth a retry.
fn give_up(answer: &mut Answer) {
    match answer {
        Answer::Results(list) => list.results.iter_mut().for_each(give_up),
        Answer::Failure(failure) => failure.error.retryable &= failure.error.code != ErrorCode::Internal,
        Answer::Reply(_) => {}
    }
}
