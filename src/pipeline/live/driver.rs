//! Connects a live `Stream` to its caller's messages, to the engine, and to whoever takes its events.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::time::sleep_until;
use whisperq_core::session::live::{Intake, Output, Piece, Stream};
use whisperq_model::{Hypothesis, Window};
use whisperq_protocol::live::MAX_AHEAD_S;
use whisperq_protocol::live::{Format, Frame};
use whisperq_protocol::{Error, ErrorCode, LiveEventKind, Priority, samples};

use super::inbox::Inbox;
use super::streams::Place;
use crate::pipeline::runner::Outcome;
use crate::pipeline::{Admission, Pipeline};

const ALIVE: Duration = Duration::from_secs(2);
/// A partial that is not done by then is dropped for a newer one.
const PARTIAL_PATIENCE: Duration = Duration::from_secs(3);
/// A caller who is less than this many seconds ahead of the clock is speaking live.
const LIVE_AHEAD_S: f64 = 5.0;
/// A window takes the engine about as long as this many seconds of audio, however little it has. The pace of shorter
/// ones therefore says nothing of ordinary utterances.
const OVERHEAD_S: f64 = 2.0;

/// A stream that has been admitted.
pub struct Live {
    pub(super) admission: Admission,
    pub(super) place: Place,
    pub(super) stream: Stream,
    pub(super) intake: Intake,
    pub(super) format: Format,
    pub(super) partials: bool,
    pub max_ahead: u64,
}

/// What is measured of a final's window.
struct Submitted {
    /// `None` if the stream is sent faster than it is spoken, and so waits for its own work.
    at: Option<Instant>,
    /// `None` if it is no ordinary utterance.
    cost: Option<usize>,
}

/// A pass over an open utterance. Dropping it drops its window.
struct Partial {
    _admission: Admission,
    deadline: Instant,
    results: mpsc::UnboundedReceiver<Outcome>,
}

impl Live {
    /// Gives each event and its offset to `tell`, up to `done`. `messages` ends only if some may have been lost.
    pub async fn run(
        self,
        pipeline: &Pipeline,
        messages: impl futures_util::Stream<Item = Bytes>,
        tell: impl FnMut(LiveEventKind, u64),
    ) -> Result<(), Error> {
        let Self { admission, place, stream, intake, format, partials, .. } = self;
        let inbox = Inbox::new(format, intake);
        let driver = Driver { pipeline, admission, place: &place, inbox: &inbox, partials };
        tokio::select! {
            biased;
            error = inbox.fill(messages) => Err(error),
            () = place.shed.cancelled() => {
                Err(Error::busy("the worker has fallen behind with its streams; resume", super::RETRY_AFTER))
            }
            outcome = driver.run(stream, tell) => outcome,
        }
    }
}

struct Driver<'a> {
    pipeline: &'a Pipeline,
    admission: Admission,
    place: &'a Place,
    inbox: &'a Inbox,
    partials: bool,
}

impl Driver<'_> {
    fn note_submission(&self, window: &Window) -> Submitted {
        let (runner, ahead_s, length) = (&self.pipeline.runner, self.inbox.ahead_s(), window.samples.len());
        // One that is further ahead runs in the background, and holds up no final.
        if ahead_s <= MAX_AHEAD_S {
            self.place.record_load(runner.cost(window, length.max(samples(OVERHEAD_S))));
        }
        let is_live = ahead_s < LIVE_AHEAD_S;
        let is_ordinary = is_live && window.seconds() >= OVERHEAD_S && !window.detect_only;
        Submitted { at: is_live.then(Instant::now), cost: is_ordinary.then(|| runner.cost(window, length)) }
    }

    async fn run(&self, mut stream: Stream, mut tell: impl FnMut(LiveEventKind, u64)) -> Result<(), Error> {
        let (inbox, idle) = (self.inbox, self.pipeline.settings.live.idle);
        let (decoders, (sender, mut results)) =
            (self.pipeline.decoders.share(Priority::High), mpsc::unbounded_channel());
        let opened = Instant::now();
        // `active` is when the stream last had work, in which time its caller may have been waiting for the window.
        let (mut told, mut active, mut submitted) = (opened, opened, HashMap::new());
        let (mut partial, mut ended, mut timed_out) = (None::<Partial>, false, false);
        loop {
            while let Some(output) =
                stream.poll().or_else(|| (told.elapsed() >= ALIVE).then(|| stream.alive()))
            {
                match output {
                    Output::Submit(id, window) => {
                        submitted.insert(id, self.note_submission(&window));
                        self.admission.submit(id, window, inbox.ahead_s(), sender.clone());
                    }
                    Output::Event(kind, offset) => {
                        if let LiveEventKind::Final(utterance) = &kind {
                            inbox.lag(utterance.end).into_iter().for_each(|lag| self.place.record_lag(lag));
                        }
                        inbox.settle(offset);
                        tell(kind, offset);
                        told = Instant::now();
                    }
                    Output::Done(_) if timed_out => {
                        if let Output::Event(kind, offset) = stream.alive() {
                            tell(kind, offset);
                        }
                        return Err(Error::new(ErrorCode::Timeout, "no message came for live.idle_s"));
                    }
                    Output::Done(duration) => {
                        let (offset, warnings) = inbox.summary();
                        tell(
                            LiveEventKind::Done { duration, warnings: [stream.warnings, warnings].concat() },
                            offset,
                        );
                        return Ok(());
                    }
                }
            }
            if partial
                .take_if(|partial| !stream.wants_partial() || partial.deadline <= Instant::now())
                .is_some()
            {
                stream.on_partial(None);
            }
            let piece = if ended { None } else { inbox.take() };
            let due = stream.due_partial().filter(|_| self.partials && !ended && piece.is_none());
            let has_worked = piece.is_some() || due.is_some();
            if let Some(piece) = piece {
                ended = piece == Piece::End;
                stream = decoders.run(move || stream.feed(piece).map(|()| stream)).await?;
            } else if let Some(channel) = due {
                let window;
                (window, stream) = decoders.run(move || Ok((stream.partial(channel), stream))).await?;
                partial = window.map(|window| Partial::start(self.pipeline, window));
            }
            let idle_at = inbox.latest().max(active) + idle;
            // Audio that never comes is a pause too.
            let overdue_at = inbox.due().zip(stream.open_pause()).map(|(due, pause)| due + pause);
            tokio::select! {
                biased;
                Some(Outcome { id, result, took, .. }) = results.recv() => {
                    active = Instant::now();
                    if let Some(Submitted { at, cost }) = submitted.remove(&id) {
                        at.into_iter().for_each(|at| self.place.record_wait(at.elapsed()));
                        cost.into_iter().for_each(|cost| self.place.record_pace(took, cost));
                    }
                    stream.on_result(id, result.map_err(|fault| Error::internal(fault.to_string()))?);
                }
                hypothesis = Partial::outcome(&mut partial) => {
                    partial = None;
                    stream.on_partial(hypothesis);
                }
                () = std::future::ready(()), if has_worked => {}
                () = inbox.changed.notified() => {}
                () = sleep_until((told + ALIVE).into()) => {}
                () = sleep_until(overdue_at.unwrap_or(idle_at).into()), if overdue_at.is_some() && !ended => {
                    inbox.commit_overdue()?;
                }
                // What it has said is still transcribed.
                () = sleep_until(idle_at.into()), if !ended && !stream.is_waiting() => {
                    timed_out = true;
                    inbox.add(Frame { end: true, ..Frame::default() })?;
                }
            }
        }
    }
}

impl Partial {
    fn start(pipeline: &Pipeline, window: whisperq_model::Window) -> Self {
        let (deadline, (sender, results)) = (Instant::now() + PARTIAL_PATIENCE, mpsc::unbounded_channel());
        let admission = pipeline.runner.admit_partial(deadline);
        admission.submit(0, window, 0.0, sender);
        Self { _admission: admission, deadline, results }
    }

    /// `None` if it failed or was dropped. Without a partial it never returns.
    async fn outcome(partial: &mut Option<Self>) -> Option<Hypothesis> {
        match partial {
            Some(partial) => partial.results.recv().await?.result.ok(),
            None => std::future::pending().await,
        }
    }
}
