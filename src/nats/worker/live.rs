//! `whisperq.live`: opening a stream here or on a peer, and its messages and events.
//!
//! Openings are rare beside requests, so a full worker simply asks all peers, and those with room answer.

use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::Message;
use futures_util::{FutureExt, StreamExt, future};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout_at;
use whisperq_client::nats::connections_made;
use whisperq_core::schedule::Class;
use whisperq_protocol::Priority;
use whisperq_protocol::live::{Frame, Open, Opened};
use whisperq_protocol::{Error, ErrorCode, LiveEvent, LiveEventKind, names};
use whisperq_runtime::live::{Live, Tally};

use super::handoff::{accept_transfers, transfer};
use crate::nats::Executor;
use crate::nats::cancellable::Entry;
use crate::nats::headers::{encoding, header};

const OFFER_TIMEOUT: Duration = Duration::from_millis(250);
/// Openings that may wait for an offer.
const MAX_WAITING: usize = 64;

pub struct Streams {
    executor: Arc<Executor>,
    waiting: Semaphore,
}

impl Streams {
    pub async fn start(executor: Arc<Executor>) -> Result<()> {
        let bus = &executor.bus;
        let streams = Arc::new(Self { executor: executor.clone(), waiting: Semaphore::new(MAX_WAITING) });
        let offering = streams.clone();
        bus.serve_peers("live.room", move |question| offering.offer_room(question)).await?;
        let taking = streams.clone();
        accept_transfers(bus, "live.take", move |opening, reply| taking.take_from_peer(opening, reply))
            .await?;
        executor.serve_group(names::live(&bus.prefix), move |opening| streams.clone().answer(opening)).await
    }

    async fn answer(self: Arc<Self>, opening: Message) {
        let bus = &self.executor.bus;
        let Some(reply) = bus.reply_subject(&opening) else { return };
        let (id, outcome) = match self.read(&opening) {
            Ok(open) => (open.options.id.clone(), self.open(open, &opening, &reply)),
            Err(error) => (None, Err(error)),
        };
        let Err(error) = outcome else { return };
        if error.code != ErrorCode::Busy || !self.hand_off(&opening, &reply).await {
            Tally::refusal(&error);
            bus.answer(&opening, &id.unwrap_or_else(names::new_id), Err(error)).await;
        }
    }

    fn read(&self, opening: &Message) -> Result<Open, Error> {
        let options = header(opening.headers.as_ref(), names::OPTIONS);
        let open = Open::read(&opening.payload, options, &self.executor.pipeline.stream_defaults())?;
        let allowed = self.executor.bus.may_publish_to(&open.events).then_some(open);
        allowed.ok_or_else(|| {
            Error::bad_request("`events` must be a subject under nats.reply_prefixes, such as an inbox")
        })
    }

    /// On success, the stream's task answers the caller.
    fn open(&self, open: Open, opening: &Message, reply: &str) -> Result<(), Error> {
        let Executor { pipeline, shutdown, cancellable, .. } = &*self.executor;
        if shutdown.stop.is_cancelled() {
            return Err(stopping());
        }
        let live = pipeline.admit_stream(&open)?;
        let id = open.options.id.clone().unwrap_or_else(names::new_id);
        let token = header(opening.headers.as_ref(), names::CANCEL_TOKEN).map(str::trim);
        let caller = Caller {
            cancellable: cancellable.enter_request(Some(&id), token, Instant::now()),
            encoding: encoding(opening.headers.as_ref()),
            reply: reply.to_owned(),
            id,
            open,
        };
        shutdown.tasks.spawn(serve(self.executor.clone(), live, caller));
        Ok(())
    }

    /// Whether a peer has taken the stream, and answers the caller.
    async fn hand_off(&self, opening: &Message, reply: &str) -> bool {
        let Ok(_permit) = self.waiting.try_acquire() else { return false };
        let bus = &self.executor.bus;
        let Ok(mut offers) = bus.ask_all_peers("live.room", &bus.worker).await else { return false };
        let deadline = tokio::time::Instant::now() + OFFER_TIMEOUT;
        while let Ok(Some(offer)) = timeout_at(deadline, offers.next()).await {
            let Some(peer) = str::from_utf8(&offer.payload).ok().filter(|peer| names::is_token(peer)) else {
                continue;
            };
            let name = format!("live.take.{peer}.{reply}");
            let verdict = transfer(bus, &name, opening.payload.clone(), opening.headers.clone()).await;
            if let ControlFlow::Break(taken) = verdict {
                return taken;
            }
        }
        false
    }

    /// The question holds the name of the worker that asks, and an offer the name of this one.
    fn offer_room(&self, question: &Message) -> Option<String> {
        let Executor { bus, pipeline, shutdown, .. } = &*self.executor;
        let has_room = pipeline.open_streams() < pipeline.max_streams() && !shutdown.stop.is_cancelled();
        (has_room && question.payload != bus.worker).then(|| bus.worker.clone())
    }

    fn take_from_peer(&self, opening: &Message, reply: &str) -> bool {
        self.executor.bus.may_publish_to(reply)
            && self.read(opening).and_then(|open| self.open(open, opening, reply)).is_ok()
    }
}

struct Caller {
    id: String,
    open: Open,
    reply: String,
    encoding: whisperq_protocol::Encoding,
    cancellable: Entry,
}

async fn serve(executor: Arc<Executor>, live: Live, caller: Caller) {
    let Caller { id, open, reply, encoding, cancellable } = caller;
    let Executor { bus, pipeline, shutdown, .. } = &*executor;
    let client = &bus.connection.client;
    let subject = format!("{}.{}", names::live(&bus.prefix), names::new_id());
    let connections = connections_made(client);
    let Ok(messages) = client.subscribe(subject.clone()).await else { return };
    // What was sent during a break is lost, and must not be taken for silence.
    let messages = messages.take_while(|_| future::ready(connections_made(client) == connections));
    let opened =
        Opened { id: id.clone(), subject, max_ahead_bytes: live.max_ahead, worker: bus.worker.clone() };
    bus.publish(&reply, encoding.encode(&opened), None, encoding).await;

    let (sender, mut events) = mpsc::unbounded_channel();
    let tell = move |kind, offset| drop(sender.send((kind, offset)));
    // A stream that resumes needs its known speakers again, so their objects are left for the caller to delete.
    let fetched = Default::default();
    let store = executor.objects.downloader(Class::Stream, Priority::High, &fetched);
    let running = AssertUnwindSafe(live.run(
        pipeline,
        &open,
        Some(&store),
        messages.map(|message| Frame::read(&message.payload)),
        tell,
    ))
    .catch_unwind();
    let work = async {
        match shutdown.stop.run_until_cancelled(cancellable.run(running)).await {
            None => Err(stopping()),
            Some(None) => Err(Error::cancelled()),
            Some(Some(outcome)) => {
                outcome.unwrap_or_else(|_| Err(Error::internal("the worker failed; resume")))
            }
        }
    };
    let mut seq = 0;
    let mut tally = Tally::new(&open);
    let forward = async {
        while let Some((kind, offset)) = events.recv().await {
            tally.settle(offset);
            seq += 1;
            let event = LiveEvent::new(&id, seq, offset, kind);
            bus.publish(&open.events, encoding.encode(&event), None, encoding).await;
        }
    };
    let error = tokio::join!(work, forward).0.err();
    let settled = tally.settled;
    let (outcome, audio_s) = tally.end(error.as_ref());
    tracing::info!(id, outcome, audio_s, "a stream ended");
    if let Some(error) = error {
        let event = LiveEvent::new(&id, seq + 1, settled, LiveEventKind::Error { error: error.clone() });
        bus.publish(&open.events, encoding.encode(&event), Some(&error), encoding).await;
    }
}

fn stopping() -> Error {
    Error::busy("the worker is stopping; resume on another", Duration::from_millis(100))
}
