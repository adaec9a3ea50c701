//! Connects a live `Stream` to its caller's frames, to the engine, and to whoever takes its events.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::time::sleep_until;
use whisperq_core::session::live::{Output, Piece, Stream};
use whisperq_core::speakers::live::Tracker;
use whisperq_core::streams::{PendingFinal, RETRY_AFTER};
use whisperq_model::{Hypothesis, Window};
use whisperq_protocol::live::{Frame, Open};
use whisperq_protocol::{Error, ErrorCode, LiveEventKind, Priority};

use super::inbox::Inbox;
use crate::files::ObjectStore;
use crate::pipeline::{Pipeline, StreamSlot};
use crate::runner::{Admission, Outcome};

/// The longest time without an event.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// A partial that is not done by then is dropped for a newer one.
const PARTIAL_TIMEOUT: Duration = Duration::from_secs(3);

/// A stream that has been admitted.
pub struct Live {
    pub(super) admission: Admission,
    pub(super) slot: StreamSlot,
    pub(super) stream: Stream,
    pub(super) inbox: Inbox,
    /// The bytes that the caller may send past the latest event's offset.
    pub max_ahead: u64,
}

struct Driver<'a> {
    pipeline: &'a Pipeline,
    admission: Admission,
    slot: &'a StreamSlot,
    inbox: &'a Inbox,
    partials: bool,
}

/// A pass over an open utterance. Dropping it drops its window.
struct Partial {
    _admission: Admission,
    deadline: Instant,
    results: mpsc::UnboundedReceiver<Outcome>,
}

impl Live {
    /// Gives each event and its offset to `emit`, up to `done`. `open` is what the stream was admitted with, and `store`
    /// has any objects that it names.
    pub async fn run(
        self,
        pipeline: &Pipeline,
        open: &Open,
        store: Option<&dyn ObjectStore>,
        frames: impl futures_util::Stream<Item = Result<Frame, Error>>,
        mut emit: impl FnMut(LiveEventKind, u64),
    ) -> Result<(), Error> {
        let Self { admission, slot, mut stream, inbox, .. } = self;
        let driver = Driver { pipeline, admission, slot: &slot, inbox: &inbox, partials: open.partials };
        let work = async {
            stream.speakers = driver.speakers(open, store, &mut emit).await?;
            driver.run(stream, emit).await
        };
        tokio::select! {
            biased;
            error = inbox.fill(frames) => Err(error),
            () = slot.evicted.cancelled() => {
                Err(Error::busy("the worker has fallen behind with its streams; resume", RETRY_AFTER))
            }
            outcome = work => outcome,
        }
    }
}

impl Driver<'_> {
    /// The caller hears that the stream is alive while the speaker models are fetched.
    async fn speakers(
        &self,
        open: &Open,
        store: Option<&dyn ObjectStore>,
        emit: &mut impl FnMut(LiveEventKind, u64),
    ) -> Result<Option<Tracker>, Error> {
        let split = open.format.channels > 1;
        let mut settings = std::pin::pin!(self.pipeline.speaker_settings(
            &open.options,
            split,
            Priority::High,
            &self.admission,
            store
        ));
        loop {
            match tokio::time::timeout(KEEP_ALIVE, &mut settings).await {
                Ok(settings) => {
                    return settings?
                        .map(|settings| Tracker::new(settings, open.speaker_state.as_ref()))
                        .transpose();
                }
                Err(_) => emit(LiveEventKind::Alive, open.offset),
            }
        }
    }

    fn note_final(&self, window: &Window) -> PendingFinal {
        let cost = |samples| self.pipeline.runner.cost(window, samples);
        let ahead_s = self.inbox.ahead_s();
        self.pipeline.streams.policy().submit(Instant::now(), self.slot.id, window, ahead_s, cost)
    }

    async fn run(&self, mut stream: Stream, mut emit: impl FnMut(LiveEventKind, u64)) -> Result<(), Error> {
        let Self { pipeline, inbox, .. } = *self;
        let permits = pipeline.decode_permits.for_request(Priority::High);
        let (sender, mut results) = mpsc::unbounded_channel();
        let (voices_sender, mut voices) = mpsc::unbounded_channel();
        let mut last_event = Instant::now();
        // A caller may have been waiting for the window, so its idle time counts from the last result too.
        let mut last_result = last_event;
        let mut pending = HashMap::new();
        // The speaker models' time counts with the next final, towards how many streams are admitted.
        let mut voices_took = Duration::ZERO;
        let mut partial = None::<Partial>;
        let mut has_ended = false;
        let mut has_timed_out = false;
        loop {
            while let Some(output) =
                stream.poll().or_else(|| (last_event.elapsed() >= KEEP_ALIVE).then(|| stream.alive()))
            {
                match output {
                    Output::Submit(id, window) => {
                        pending.insert(id, self.note_final(&window));
                        self.admission.submit(id, window, inbox.ahead_s(), sender.clone());
                    }
                    Output::FindVoices(id, samples) => {
                        self.admission.find_voices(id, samples, inbox.ahead_s(), voices_sender.clone())
                    }
                    Output::Event(kind, offset) => {
                        if let LiveEventKind::Final(utterance) = &kind
                            && let Some(lag) = inbox.lag(utterance.end)
                        {
                            pipeline.streams.record_lag(lag);
                        }
                        inbox.settle(offset);
                        emit(kind, offset);
                        last_event = Instant::now();
                    }
                    Output::Done(_) if has_timed_out => {
                        if let Output::Event(kind, offset) = stream.alive() {
                            emit(kind, offset);
                        }
                        return Err(Error::new(ErrorCode::Timeout, "no message came for live.idle_s"));
                    }
                    Output::Done(duration) => {
                        let warnings = [stream.warnings, inbox.warnings()].concat();
                        emit(LiveEventKind::Done { duration, warnings }, inbox.received());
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
            let piece = if has_ended { None } else { inbox.take() };
            let due = stream.due_partial().filter(|_| self.partials && !has_ended && piece.is_none());
            let has_worked = piece.is_some() || due.is_some();
            if let Some(piece) = piece {
                has_ended = piece == Piece::End;
                stream = permits.run(move || stream.feed(piece).map(|()| stream)).await?;
            } else if let Some(channel) = due {
                let window;
                (window, stream) = permits.run(move || Ok((stream.partial(channel), stream))).await?;
                partial = window.map(|window| Partial::start(pipeline, window));
            }
            let idle_at = inbox.arrivals.lock().latest.max(last_result) + pipeline.settings.live.idle;
            // Audio that never comes is a pause too.
            let overdue_at =
                inbox.arrivals.lock().due.zip(stream.open_pause()).map(|(due, pause)| due + pause);
            tokio::select! {
                biased;
                Some(outcome) = results.recv() => {
                    last_result = Instant::now();
                    if let Some(pending) = pending.remove(&outcome.id) {
                        pipeline.streams.finish(pending, outcome.took + std::mem::take(&mut voices_took));
                    }
                    stream.on_result(outcome.id, outcome.into_result()?);
                }
                Some(outcome) = voices.recv() => {
                    last_result = Instant::now();
                    voices_took += outcome.took;
                    stream.on_pieces(outcome.id, outcome.into_result()?);
                }
                hypothesis = Partial::outcome(&mut partial) => {
                    partial = None;
                    stream.on_partial(hypothesis);
                }
                () = std::future::ready(()), if has_worked => {}
                () = inbox.changed.notified() => {}
                () = sleep_until((last_event + KEEP_ALIVE).into()) => {}
                () = sleep_until(overdue_at.unwrap_or(idle_at).into()), if overdue_at.is_some() && !has_ended => {
                    inbox.commit_overdue()?;
                }
                // What an idle caller has said is still transcribed.
                () = sleep_until(idle_at.into()), if !has_ended && !stream.is_waiting() => {
                    has_timed_out = true;
                    inbox.add(Frame { end: true, ..Frame::default() })?;
                }
            }
        }
    }
}

impl Partial {
    fn start(pipeline: &Pipeline, window: Window) -> Self {
        let deadline = Instant::now() + PARTIAL_TIMEOUT;
        let (sender, results) = mpsc::unbounded_channel();
        let admission = pipeline.runner.admit_partial(deadline);
        admission.submit(0, window, 0.0, sender);
        Self { _admission: admission, deadline, results }
    }

    /// `None` if the partial failed or was dropped. Without a partial this never returns.
    async fn outcome(partial: &mut Option<Self>) -> Option<Hypothesis> {
        match partial {
            Some(partial) => partial.results.recv().await?.result.ok(),
            None => std::future::pending().await,
        }
    }
}
