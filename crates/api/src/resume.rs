//! Opens a stream on a worker, follows it there, and opens it again when that worker is gone.

use std::time::Duration;

use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use whisperq_protocol::live::Frame;
use whisperq_protocol::{ErrorCode, LiveEvent, LiveEventKind, Options};

use crate::error::{Error, jittered};
use crate::handles::{Input, LiveAudio, LiveEvents, LiveOptions, PIECE_BYTES};
use crate::state::ResumeState;

/// How many pieces of audio may wait to be sent.
const WAITING_PIECES: usize = 16;
/// A stream that has begun waits at least this long for a worker.
const MIN_RESUME_WAIT: Duration = Duration::from_secs(60);
/// An opening that has lasted this long restarts the time after which a failing stream is given up.
const STEADY: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(100);

/// Opens a stream on a pool or in this process.
pub trait Transport: Clone + Send + Sync + 'static {
    type Link: Link;

    /// `opening` has the protocol's fields but for `events`, and `options` has the caller's headers.
    fn open(self, opening: Value, options: Options)
    -> impl Future<Output = Result<Self::Link, Error>> + Send;
}

/// One opening of a stream, on one worker. Dropping it cancels the stream there.
pub trait Link: Send + 'static {
    /// The bytes that may be sent past the latest event's offset.
    fn max_ahead(&self) -> u64;

    /// The bytes of audio that fit one frame.
    fn max_frame(&self) -> usize;

    fn send(&mut self, frame: Frame) -> impl Future<Output = Result<(), Error>> + Send;

    /// No event may be lost if the future is dropped. A failed stream returns `Err`, and no `Error` event.
    fn next(&mut self) -> impl Future<Output = Result<LiveEvent, Error>> + Send;
}

struct Resumer<T> {
    transport: T,
    retry_for: Duration,
    state: ResumeState,
    inputs: mpsc::Receiver<Input>,
    outputs: mpsc::UnboundedSender<Result<LiveEvent, Error>>,
}

/// The offsets up to which audio and commits have been sent on one link.
struct Sent {
    audio: u64,
    commits: u64,
    has_ended: bool,
}

/// Returns once a worker has the stream. The caller must spawn the future, which carries it to its end.
pub async fn open_stream<T: Transport>(
    transport: T,
    options: &LiveOptions,
    retry_for: Duration,
) -> Result<(LiveAudio, LiveEvents, impl Future<Output = ()> + Send + use<T>), Error> {
    let (audio, inputs) = mpsc::channel(WAITING_PIECES);
    let (outputs, events) = mpsc::unbounded_channel();
    let resumer = Resumer { transport, retry_for, state: ResumeState::new(options.clone()), inputs, outputs };
    let began = std::time::Instant::now();
    loop {
        match resumer.open().await {
            Ok(link) => return Ok((LiveAudio(audio), LiveEvents(events), resumer.run(link))),
            Err(error) => sleep(error.busy_pause(began, retry_for).ok_or(error)?).await,
        }
    }
}

impl<T: Transport> Resumer<T> {
    /// Runs until the stream is over, or nobody takes its events.
    async fn run(mut self, link: T::Link) {
        let outputs = self.outputs.clone();
        tokio::select! {
            // If both halves are dropped, the stream is cancelled and not merely ended.
            biased;
            () = outputs.closed() => {}
            outcome = self.follow_and_resume(link) => outcome.unwrap_or_else(|error| drop(outputs.send(Err(error)))),
        }
    }

    async fn follow_and_resume(&mut self, link: T::Link) -> Result<(), Error> {
        let mut link = Ok(link);
        let mut failing_since = None;
        let mut has_warned = false;
        loop {
            let began = Instant::now();
            let offset = self.state.offset;
            let error = match link {
                Ok(link) => match self.follow(link).await {
                    Ok(()) => return Ok(()),
                    Err(error) => error,
                },
                Err(error) => error,
            };
            // The worker has given up waiting for audio, so no worker is asked until there is some.
            let timed_out = matches!(&error, Error::Refused(error) if error.code == ErrorCode::Timeout);
            let is_idle = timed_out && self.state.audio.is_empty();
            while is_idle && self.state.audio.is_empty() && !self.state.ended {
                self.state.add(self.inputs.recv().await);
            }
            failing_since =
                failing_since.filter(|_| !is_idle && self.state.offset == offset && began.elapsed() < STEADY);
            let may_resume = match &error {
                Error::Refused(error) => error.retryable,
                other => matches!(other, Error::Unavailable(_)),
            };
            match failing_since {
                _ if !may_resume => return Err(error),
                None => {
                    failing_since = Some(Instant::now());
                    has_warned = false;
                }
                Some(since) if since.elapsed() > self.retry_for.max(MIN_RESUME_WAIT) => {
                    return Err(error);
                }
                Some(_) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(cause = %error, "a live stream has lost its worker, and waits for another");
                    }
                    self.take_audio_during(sleep(jittered(error.retry_after().unwrap_or(RETRY)))).await
                }
            }
            if let Some(done) = self.state.done() {
                let _ = self.outputs.send(Ok(done));
                return Ok(());
            }
            link = self.take_audio_during(self.open()).await;
        }
    }

    /// Goes on taking audio while `work` runs, since a microphone cannot wait.
    async fn take_audio_during<O>(&mut self, work: impl Future<Output = O>) -> O {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                biased;
                outcome = &mut work => return outcome,
                input = self.inputs.recv(), if self.state.has_room() => self.state.add(input),
            }
        }
    }

    fn open(&self) -> impl Future<Output = Result<T::Link, Error>> + use<T> {
        self.transport.clone().open(self.state.opening(), self.state.options.options.clone())
    }

    async fn follow(&mut self, mut link: T::Link) -> Result<(), Error> {
        let mut sent = Sent { audio: self.state.offset, commits: self.state.offset, has_ended: false };
        loop {
            while let Some(frame) = sent.next_frame(&self.state, &link) {
                link.send(frame).await?;
            }
            tokio::select! {
                biased;
                event = link.next() => {
                    let event = event?;
                    let is_done = matches!(event.kind, LiveEventKind::Done { .. });
                    self.state.accept(event).into_iter().for_each(|event| drop(self.outputs.send(Ok(event))));
                    if is_done {
                        return Ok(());
                    }
                }
                input = self.inputs.recv(), if self.state.has_room() => self.state.add(input),
            }
        }
    }
}

impl Sent {
    /// Commits go ahead of their audio, so that the worker has not read past them.
    fn next_frame(&mut self, state: &ResumeState, link: &impl Link) -> Option<Frame> {
        if let Some(commit) = state.commits.iter().find(|commit| **commit > self.commits) {
            self.commits = *commit;
            return Some(Frame { offset: Some(*commit), commit: true, ..Frame::default() });
        }
        let from = self.audio.max(state.offset);
        let max_bytes = link.max_frame().clamp(1, PIECE_BYTES) as u64;
        self.audio = state.end().min(state.offset + link.max_ahead()).min(from + max_bytes);
        if self.audio > from {
            let [start, end] = [from, self.audio].map(|offset| (offset - state.offset) as usize);
            let pcm = state.audio.range(start..end).copied().collect::<Vec<_>>().into();
            return Some(Frame { offset: Some(from), pcm: Some(pcm), ..Frame::default() });
        }
        let ends = state.ended && self.audio == state.end() && !self.has_ended;
        self.has_ended |= ends;
        ends.then(|| Frame { end: true, ..Frame::default() })
    }
}
