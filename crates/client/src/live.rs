//! Live streams over NATS.

use std::time::Duration;

use async_nats::{Request, RequestErrorKind, StatusCode, Subscriber};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};
use whisperq_api::{Link, LiveAudio, LiveEvents, LiveOptions, Transport, open_stream};
use whisperq_protocol::live::{Frame, Opened};
use whisperq_protocol::{Answer, Encoding, LiveEvent, LiveEventKind, names};

use crate::nats::{body_room, connections_made};
use crate::request::{CancelOnDrop, headers};
use crate::{Client, Error, Options, no_worker};

/// A worker that says nothing for this long is gone.
const SILENCE: Duration = Duration::from_secs(5);
/// What a frame takes besides its audio, at most.
const FRAMING: usize = 64;

#[derive(Clone)]
struct Pool(Client);

struct WorkerLink {
    nats: async_nats::Client,
    opened: Opened,
    inbox: String,
    events: Subscriber,
    guard: CancelOnDrop,
    /// How many connections the client had made at the opening.
    connections: u64,
    seq: u64,
    heard: Instant,
}

impl Client {
    /// Opens a live stream. If its worker stops or dies, it resumes on another, and no final is missing or doubled.
    /// `busy` is retried as for a request, and a stream that has begun waits at least a minute for a worker.
    ///
    /// ```no_run
    /// # use whisperq_client::{Client, LiveOptions, protocol::LiveEventKind};
    /// # async fn example(client: Client, samples: Vec<u8>) -> Result<(), whisperq_client::Error> {
    /// let (mut audio, mut events) = client.live(&LiveOptions::default()).await?;
    /// tokio::spawn(async move { audio.send(&samples).await });
    /// while let Some(event) = events.next().await {
    ///     if let LiveEventKind::Final(utterance) = event?.kind {
    ///         println!("{}", utterance.text);
    ///     }
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn live(&self, options: &LiveOptions) -> Result<(LiveAudio, LiveEvents), Error> {
        let mut options = options.clone();
        let uploads = self.upload_references(&mut options.options).await?;
        let (audio, events, task) = open_stream(Pool(self.clone()), &options, self.retry_for).await?;
        self.cleanup.spawn(async move {
            task.await;
            for upload in uploads {
                upload.discard().await;
            }
        });
        Ok((audio, events))
    }
}

impl Transport for Pool {
    type Link = WorkerLink;

    async fn open(self, mut opening: Value, options: Options) -> Result<WorkerLink, Error> {
        let Self(client) = self;
        let Client { nats, settings, .. } = &client;
        let inbox = nats.new_inbox();
        opening["events"] = inbox.clone().into();
        client.check_connection()?;
        let connections = connections_made(nats);
        let token = names::new_id();
        let events = nats.subscribe(inbox.clone()).await.map_err(Error::unavailable)?;
        let request = Request::new()
            .headers(headers(&options, &[(names::CANCEL_TOKEN, &token)])?)
            .payload(Encoding::MessagePack.encode(&opening).into())
            .timeout(Some(SILENCE));
        let mut guard = CancelOnDrop::new(&client, &token);
        let subject = names::live(&settings.nats.prefix);
        let reply = match nats.send_request(subject.clone(), request).await {
            Ok(reply) => reply.payload,
            Err(error) if error.kind() == RequestErrorKind::NoResponders => {
                guard.disarm();
                return Err(no_worker(&subject));
            }
            Err(error) => {
                return Err(Error::unavailable(format!("cannot open a stream on {subject}: {error}")));
            }
        };
        let Ok(opened) = rmp_serde::from_slice(&reply) else {
            guard.disarm();
            return Err(match rmp_serde::from_slice(&reply) {
                Ok(Answer::Failure(failure)) => failure.error.into(),
                _ => Error::unavailable("what answered is not a whisperq worker"),
            });
        };
        Ok(WorkerLink {
            nats: nats.clone(),
            opened,
            inbox,
            events,
            guard,
            connections,
            seq: 0,
            heard: Instant::now(),
        })
    }
}

impl Link for WorkerLink {
    fn max_ahead(&self) -> u64 {
        self.opened.max_ahead_bytes
    }

    fn max_frame(&self) -> usize {
        body_room(self.nats.max_payload()).saturating_sub(FRAMING)
    }

    async fn send(&mut self, frame: Frame) -> Result<(), Error> {
        let body = Encoding::MessagePack.encode(&frame).into();
        // With a reply subject, the server says at once if the worker has gone.
        let sent = self.nats.publish_with_reply(self.opened.subject.clone(), self.inbox.clone(), body).await;
        sent.map_err(Error::unavailable)
    }

    async fn next(&mut self) -> Result<LiveEvent, Error> {
        let Ok(Some(message)) = timeout_at(self.heard + SILENCE, self.events.next()).await else {
            return Err(Error::unavailable("the stream's worker has fallen silent"));
        };
        self.heard = Instant::now();
        // Audio may have been lost with the connection, and the worker would take that for silence.
        if connections_made(&self.nats) != self.connections {
            return Err(Error::unavailable("the connection to the NATS server broke"));
        }
        if message.status == Some(StatusCode::NO_RESPONDERS) {
            return Err(Error::unavailable("the stream's worker has gone"));
        }
        self.seq += 1;
        match rmp_serde::from_slice::<LiveEvent>(&message.payload) {
            Ok(LiveEvent { kind: LiveEventKind::Error { error }, .. }) => {
                self.guard.disarm();
                Err(error.into())
            }
            Ok(event) if event.seq == self.seq => {
                if matches!(event.kind, LiveEventKind::Done { .. }) {
                    self.guard.disarm();
                }
                Ok(event)
            }
            _ => Err(Error::unavailable("an event of the stream was lost")),
        }
    }
}
