//! Carries out the policy's actions for one delivery of a job.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::Either;
use tokio::sync::{RwLockReadGuard, RwLockWriteGuard};
use tracing::{Span, info_span};
use whisperq_protocol::{Answer, Error, ErrorCode, Pointer, names, quoted};
use whisperq_runtime::runner::Admission;

use super::Jobs;
use super::job::{Job, errors};
use super::policy::{Action, Ending, Event, Policy, RETRY_DELAY, Verdict};
use super::records::{Attempts, StoredResult, VERSION, fields};
use crate::nats::Interrupted;
use crate::nats::call::{Answered, UsedObject};
use crate::nats::headers::encoding;
use crate::nats::intake;

/// How long running jobs get when the worker stops. Unlike requests, they lose nothing by moving.
const STOP_GRACE: Duration = Duration::from_secs(3);

/// What one action leaves for a later one.
#[derive(Default)]
struct Held<'a> {
    /// The entry in the results bucket, as last read or written.
    stored: Option<StoredResult>,
    /// The worker that began the last attempt.
    last_worker: Option<String>,
    run_lock: Option<Either<RwLockReadGuard<'a, ()>, RwLockWriteGuard<'a, ()>>>,
    admission: Option<Admission>,
    answered: Option<Answered>,
    /// The result that is to be stored.
    result: Option<StoredResult>,
    store_span: Option<Span>,
}

impl Jobs {
    pub(super) async fn process(&self, job: &Job) -> Ending {
        let cancellable = self.executor.cancellable.enter_job(&job.id);
        let mut policy = Policy::new(job.mark, self.settings.max_attempts, job.version().trim() == "1");
        let mut held = Held::default();
        let mut action = Policy::FIRST;
        loop {
            match action {
                Action::End(ending) => return ending,
                Action::Conclude(_) | Action::Announce => _ = cancellable.leave(),
                _ => {}
            }
            let step = self.perform(action, job, &mut held);
            let outcome = if action.is_cancellable() {
                cancellable.run(step).await.unwrap_or(Ok(Event::Cancelled))
            } else {
                step.await
            };
            action = policy.next(action, *outcome.as_ref().unwrap_or(&Event::Failed));
            let Err(error) = outcome else { continue };
            let cause = format!("{error:#}");
            match action {
                Action::Pause => tracing::warn!(id = job.id, cause, "cannot store a result; trying again"),
                Action::End(_) => tracing::warn!(id = job.id, cause, "cannot begin a job"),
                _ => {}
            }
        }
    }

    async fn perform<'a>(&'a self, action: Action, job: &Job, held: &mut Held<'a>) -> Result<Event> {
        match action {
            Action::ReadResult => {
                let (stored, revision) = self.ledger.results.get::<StoredResult>(&job.key).await?;
                let mark = stored.as_ref().map(|stored| stored.mark);
                held.stored = stored;
                return Ok(Event::Result { mark, revision });
            }
            Action::CheckStream => {
                return Ok(Event::Stream { is_current: self.ledger.is_current(job.mark).await? });
            }
            Action::Reuse => {
                held.result = self.reuse(job, held.stored.take().context("no result was read")?).await?;
                return Ok(if held.result.is_some() { Event::Done } else { Event::NotReusable });
            }
            Action::ReadAttempts => {
                let (attempts, revision) = self.ledger.attempts_of(&job.key, job.mark).await?;
                let count = attempts.as_ref().map_or(0, |attempts| attempts.count);
                held.last_worker = attempts.map(|attempts| attempts.worker);
                return Ok(Event::Attempts { count, revision });
            }
            Action::AskPeer => {
                let peer = held.last_worker.take().filter(|worker| *worker != self.executor.bus.worker);
                if let Some(peer) = peer
                    && self.advance_at(&peer, job.mark).await.is_some()
                {
                    return Ok(Event::RunsElsewhere { retry_after: self.settings.ack_wait });
                }
            }
            Action::Admit { exclusive } => return Ok(self.admit(job, exclusive, held).await),
            Action::BeginAttempt { count, revision } | Action::UndoAttempt { count, revision, .. } => {
                let worker = self.executor.bus.worker.clone();
                let attempts = Attempts { v: VERSION, mark: job.mark, count, worker };
                let revision = self.ledger.record_attempts(&job.key, &attempts, revision).await?;
                return Ok(Event::Recorded { revision });
            }
            Action::Run => return self.run(job, held).await,
            Action::Conclude(verdict) => self.conclude(job, verdict, held).await?,
            Action::Store { revision } => {
                let result = held.result.as_ref().context("no result was built")?;
                held.stored = Some(self.ledger.store(&job.id, result, revision, job.result_room).await?);
            }
            Action::Pause => {
                let pause = self.executor.shutdown.stop.run_until_cancelled(tokio::time::sleep(RETRY_DELAY));
                return Ok(pause.await.map_or(Event::Stopping, |()| Event::Done));
            }
            Action::Announce => {
                held.store_span = None;
                let stored = held.stored.take().context("no result was stored")?;
                self.executor.objects.delete_used(&stored.audio_objects).await;
                self.announce(job, stored).await;
            }
            Action::End(_) => {}
        }
        Ok(Event::Done)
    }

    /// The earlier result, if it was a success for the same request and the same audio.
    async fn reuse(&self, job: &Job, earlier: StoredResult) -> Result<Option<StoredResult>> {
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
        // A large result is stored again in full, so that it lasts as long as the new pointer to it.
        let whole = self.ledger.whole(&earlier).await.ok();
        Ok(whole.map(|whole| StoredResult { mark: job.mark, audio_objects, ..whole }))
    }

    async fn admit<'a>(&'a self, job: &Job, exclusive: bool, held: &mut Held<'a>) -> Event {
        let locking = async {
            if exclusive {
                Either::Right(self.exclusive_run.write().await)
            } else {
                Either::Left(self.exclusive_run.read().await)
            }
        };
        held.run_lock = self.executor.shutdown.stop.run_until_cancelled(locking).await;
        if held.run_lock.is_none() {
            return Event::Stopping;
        }
        match intake::admit(&self.executor.pipeline, &job.call) {
            Ok(admission) => held.admission = Some(admission),
            Err(error) => return busy(&error),
        }
        Event::Done
    }

    async fn run(&self, job: &Job, held: &mut Held<'_>) -> Result<Event> {
        let admission = held.admission.take().context("the job was not admitted")?;
        self.held.lock().insert(job.mark, Some(job.call.advance.clone()));
        let grace = async {
            self.executor.shutdown.stop.cancelled().await;
            tokio::time::sleep(STOP_GRACE).await;
        };
        let outcome = tokio::select! {
            outcome = self.executor.answer(admission, &job.call, job.headers.as_ref()) => outcome,
            () = grace => Err(self.executor.interruption()),
        };
        let answer = match outcome {
            Ok(answered) => &held.answered.insert(answered).answer,
            Err(Interrupted::Crashed) => return Ok(Event::Crashed),
            Err(Interrupted::Stopping) => return Ok(Event::Stopping),
        };
        Ok(match answer.error() {
            Some(error) if error.code == ErrorCode::Busy => busy(error),
            _ if errors(answer).iter().any(|error| error.code == ErrorCode::Internal) => Event::InternalError,
            _ => Event::Done,
        })
    }

    async fn conclude(&self, job: &Job, verdict: Verdict, held: &mut Held<'_>) -> Result<()> {
        held.admission = None;
        held.run_lock = None;
        let failure = |error| Some(Answered::failure(&job.id, error));
        let answered = match verdict {
            Verdict::Reused => None,
            Verdict::Answered => held.answered.take(),
            Verdict::Cancelled => failure(Error::cancelled()),
            Verdict::UnknownVersion => failure(Error::bad_request(format!(
                "{} is {}, and this worker reads version 1",
                names::VERSION,
                quoted(job.version())
            ))),
            Verdict::GivenUp { attempts } => failure(Error::internal(format!(
                "the job was given up after {attempts} runs in which its worker crashed or went silent"
            ))),
        };
        if let Some(mut answered) = answered {
            make_final(&mut answered.answer);
            let (result, answer) = job.result(answered);
            self.executor.record(&answer, &job.call);
            held.result = Some(result);
        }
        let result = held.result.as_mut().context("no result was built")?;
        if result.request_sha256.is_none() {
            result.note_kept_audio(self.executor.objects.named(&job.call, job.mark.queued_at_us).await);
        }
        held.store_span = Some(info_span!(parent: &job.call.span, "store"));
        Ok(())
    }

    /// Publishes a result to the job's `Whisperq-Reply-To`.
    pub(super) async fn announce(&self, job: &Job, mut result: StoredResult) {
        let Some(subject) = &job.reply_to else { return };
        let encoding = encoding(job.headers.as_ref());
        let mut body = encoding.encode(&result);
        // As JSON, a result that fits the bucket may not fit a message.
        if body.len() > self.executor.bus.body_room() {
            let Ok(object) = self.executor.objects.put_reply(&body).await else { return };
            result.answer = fields(&Pointer { id: job.id.clone(), object });
            body = encoding.encode(&result);
        }
        let error = result.answer.remove("error").and_then(|error| serde_json::from_value(error).ok());
        self.executor.bus.publish(subject, body, error.as_ref(), encoding).await;
    }
}

fn busy(error: &Error) -> Event {
    Event::Busy { retry_after: Duration::from_millis(error.retry_after_ms.unwrap_or(0)) }
}

/// A job that is concluded has had its last attempt, so its internal errors are not retryable.
fn make_final(answer: &mut Answer) {
    match answer {
        Answer::Results(list) => list.results.iter_mut().for_each(make_final),
        Answer::Failure(failure) => failure.error.retryable &= failure.error.code != ErrorCode::Internal,
        Answer::Reply(_) => {}
    }
}
