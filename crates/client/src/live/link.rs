//! Opens a stream on a worker, follows it there, and opens it again when that worker is gone.

use std::time::Duration;

use async_nats::{Message, Request, RequestErrorKind, StatusCode, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use whisperq_protocol::live::Opened;
use whisperq_protocol::{Answer, Encoding, ErrorCode, LiveEvent, LiveEventKind, names};

use super::input::{Input, LiveOptions, PIECE_BYTES};
use super::progress::Progress;
use crate::nats::{body_room, connections_made};
use crate::request::{CancelOnDrop, headers};
use crate::{Client, Error, Options, jittered, no_worker, unavailable};

/// A worker that says nothing for this long is gone.
const SILENCE: Duration = Duration::from_secs(5);
/// A stream that has begun waits at least this long for a worker.
const MIN_RESUME_WAIT: Duration = Duration::from_secs(60);
/// An opening that has lasted this long was a success.
const STEADY: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(100);

pub struct Resumer {
    client: Client,
    progress: Progress,
    inputs: mpsc::Receiver<Input>,
    outputs: mpsc::UnboundedSender<Result<LiveEvent, Error>>,
}

/// One opening of the stream, on one worker.
pub struct Link {
    opened: Opened,
    inbox: String,
    events: Subscriber,
    guard: CancelOnDrop,
    /// How many connections the client had made at the opening.
    connections: u64,
    seq: u64,
    /// The offsets up to which audio and commits have been sent.
    sent: u64,
    committed: u64,
    ended: bool,
}

#[derive(Default, Serialize)]
struct Frame {
    offset: Option<u64>,
    pcm: Option<Bytes>,
    commit: bool,
    end: bool,
}

impl Resumer {
    pub(super) fn new(
        client: Client,
        options: &LiveOptions,
        inputs: mpsc::Receiver<Input>,
        outputs: mpsc::UnboundedSender<Result<LiveEvent, Error>>,
    ) -> Self {
        Self { client, progress: Progress::new(options.clone()), inputs, outputs }
    }

    pub async fn open_first(&self) -> Result<Link, Error> {
        let began = std::time::Instant::now();
        loop {
            match self.open().await {
                Err(error) => sleep(self.client.busy_pause(&error, began).ok_or(error)?).await,
                link => return link,
            }
        }
    }

    /// Runs until the stream is over, or nobody takes its events.
    pub async fn run(mut self, link: Link) {
        let outputs = self.outputs.clone();
        tokio::select! {
            // If both halves are dropped, the stream is cancelled and not merely ended.
            biased;
            () = outputs.closed() => {}
            outcome = self.follow_and_resume(link) => outcome.unwrap_or_else(|error| drop(outputs.send(Err(error)))),
        }
    }

    async fn follow_and_resume(&mut self, link: Link) -> Result<(), Error> {
        let mut link = Ok(link);
        let mut failing_since = None;
        loop {
            let began = Instant::now();
            let offset = self.progress.offset;
            let error = match link {
                Ok(link) => match self.follow(link).await {
                    Ok(()) => return Ok(()),
                    Err(error) => error,
                },
                Err(error) => error,
            };
            // The worker has given up waiting for audio, so no worker is asked until there is some.
            let timed_out = matches!(&error, Error::Refused(error) if error.code == ErrorCode::Timeout);
            let is_idle = timed_out && self.progress.audio.is_empty();
            while is_idle && self.progress.audio.is_empty() && !self.progress.ended {
                self.progress.add(self.inputs.recv().await);
            }
            failing_since = failing_since
                .filter(|_| !is_idle && self.progress.offset == offset && began.elapsed() < STEADY);
            let may_resume = match &error {
                Error::Refused(error) => error.retryable,
                other => matches!(other, Error::Unavailable(_)),
            };
            match failing_since {
                _ if !may_resume => return Err(error),
                None => failing_since = Some(Instant::now()),
                Some(since) if since.elapsed() > self.client.retry_for.max(MIN_RESUME_WAIT) => {
                    return Err(error);
                }
                Some(_) => {
                    self.take_audio_during(sleep(jittered(error.retry_after().unwrap_or(RETRY)))).await
                }
            }
            if let Some(done) = self.progress.done() {
                let _ = self.outputs.send(Ok(done));
                return Ok(());
            }
            link = self.take_audio_during(self.open()).await;
        }
    }

    /// Goes on taking audio while `work` runs, since a microphone cannot wait.
    async fn take_audio_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                biased;
                outcome = &mut work => return outcome,
                input = self.inputs.recv(), if self.progress.has_room() => self.progress.add(input),
            }
        }
    }

    fn open(&self) -> impl Future<Output = Result<Link, Error>> + use<> {
        let inbox = self.client.nats.new_inbox();
        let options = self.progress.options.options.clone();
        let opening = Encoding::MessagePack.encode(&self.progress.opening(&inbox));
        Link::open(self.client.clone(), options, opening, inbox, self.progress.offset)
    }

    async fn follow(&mut self, mut link: Link) -> Result<(), Error> {
        let mut heard = Instant::now();
        loop {
            let nats = &self.client.nats;
            while let Some(frame) = link.next_frame(&self.progress, body_room(nats.max_payload())) {
                let subject = link.opened.subject.clone();
                let body = Encoding::MessagePack.encode(&frame);
                // With a reply subject, the server says at once if the worker has gone.
                nats.publish_with_reply(subject, link.inbox.clone(), body.into())
                    .await
                    .map_err(unavailable)?;
            }
            tokio::select! {
                biased;
                Some(message) = link.events.next() => {
                    heard = Instant::now();
                    let event = link.read(&self.client, &message)?;
                    let is_done = matches!(event.kind, LiveEventKind::Done { .. });
                    self.progress.accept(event).into_iter().for_each(|event| drop(self.outputs.send(Ok(event))));
                    if is_done {
                        link.guard.disarm();
                        return Ok(());
                    }
                }
                () = sleep_until(heard + SILENCE) => return Err(unavailable("the stream's worker has fallen silent")),
                input = self.inputs.recv(), if self.progress.has_room() => self.progress.add(input),
            }
        }
    }
}

impl Link {
    async fn open(
        client: Client,
        options: Options,
        opening: Vec<u8>,
        inbox: String,
        offset: u64,
    ) -> Result<Self, Error> {
        let Client { nats, settings, .. } = &client;
        client.check_connection()?;
        let connections = connections_made(nats);
        let token = names::new_id();
        let events = nats.subscribe(inbox.clone()).await.map_err(unavailable)?;
        let request = Request::new()
            .headers(headers(&options, &[(names::CANCEL_TOKEN, &token)])?)
            .payload(opening.into())
            .timeout(Some(SILENCE));
        let mut guard = CancelOnDrop::new(&client, &token);
        let subject = names::live(&settings.nats.prefix);
        let reply = match nats.send_request(subject.clone(), request).await {
            Ok(reply) => reply.payload,
            Err(error) if error.kind() == RequestErrorKind::NoResponders => {
                guard.disarm();
                return Err(no_worker(&subject));
            }
            Err(error) => return Err(unavailable(format!("cannot open a stream on {subject}: {error}"))),
        };
        let Ok(opened) = rmp_serde::from_slice(&reply) else {
            guard.disarm();
            return Err(match rmp_serde::from_slice(&reply) {
                Ok(Answer::Failure(failure)) => failure.error.into(),
                _ => unavailable("what answered is not a whisperq worker"),
            });
        };
        Ok(Self {
            opened,
            inbox,
            events,
            guard,
            connections,
            seq: 0,
            sent: offset,
            committed: offset,
            ended: false,
        })
    }

    /// Commits go ahead of their audio, so that the worker has not read past them.
    fn next_frame(&mut self, progress: &Progress, room: usize) -> Option<Frame> {
        if let Some(commit) = progress.commits.iter().find(|commit| **commit > self.committed) {
            self.committed = *commit;
            return Some(Frame { offset: Some(*commit), commit: true, ..Frame::default() });
        }
        let from = self.sent.max(progress.offset);
        let max_bytes = room.saturating_sub(64).clamp(1, PIECE_BYTES) as u64;
        self.sent = progress.end().min(progress.offset + self.opened.max_ahead_bytes).min(from + max_bytes);
        if self.sent > from {
            let [start, end] = [from, self.sent].map(|offset| (offset - progress.offset) as usize);
            let pcm = progress.audio.range(start..end).copied().collect::<Vec<_>>().into();
            return Some(Frame { offset: Some(from), pcm: Some(pcm), ..Frame::default() });
        }
        let ends = progress.ended && self.sent == progress.end() && !self.ended;
        self.ended |= ends;
        ends.then(|| Frame { end: true, ..Frame::default() })
    }

    fn read(&mut self, client: &Client, message: &Message) -> Result<LiveEvent, Error> {
        // Audio may have been lost with the connection, and the worker would take that for silence.
        if connections_made(&client.nats) != self.connections {
            return Err(unavailable("the connection to the NATS server broke"));
        }
        if message.status == Some(StatusCode::NO_RESPONDERS) {
            return Err(unavailable("the stream's worker has gone"));
        }
        self.seq += 1;
        match rmp_serde::from_slice::<LiveEvent>(&message.payload) {
            Ok(LiveEvent { kind: LiveEventKind::Error { error }, .. }) => {
                self.guard.disarm();
                Err(error.into())
            }
            Ok(event) if event.seq == self.seq => Ok(event),
            _ => Err(unavailable("an event of the stream was lost")),
        }
    }
}
