//! Request-reply in the queue group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::{Message, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use tracing::info_span;

use super::handoff::Handoff;
use super::incoming::Incoming;
use crate::nats::call::Answered;
use crate::nats::headers::encoding;
use crate::nats::intake;
use crate::nats::{Bus, Executor, Interrupted, Shutdown, message};
use crate::telemetry::trace;
use whisperq_client::nats::jetstream::microseconds;
use whisperq_protocol::{Answer, Error, ErrorCode, Pointer, names};
use whisperq_runtime::runner::Admission;

/// While the whole pool is full, refusals gather for this long and leave together. Each write wakes the
/// server and a caller, which on a shared machine interrupts the engine. It also slows blind retries.
const REFUSAL_ROUND: Duration = Duration::from_millis(30);

pub struct Requests {
    bus: Arc<Bus>,
    shutdown: Shutdown,
    executor: Arc<Executor>,
    handoff: Handoff,
}

impl Requests {
    pub async fn start(executor: Arc<Executor>) -> Result<()> {
        let requests = Arc::new(Self {
            bus: executor.bus.clone(),
            shutdown: executor.shutdown.clone(),
            handoff: Handoff::new(&executor),
            executor,
        });
        // Unconstrained, the task empties the buffer before the client may read from its socket again.
        let taking = requests.clone().take_requests(requests.join_group().await?);
        requests.shutdown.tasks.spawn(tokio::task::unconstrained(taking));
        let taker = requests.clone();
        requests.handoff.start(move |incoming| taker.take_from_peer(incoming)).await
    }

    async fn join_group(&self) -> Result<Subscriber> {
        let subject = names::transcribe(&self.bus.prefix);
        Ok(self.bus.connection.client.queue_subscribe(subject, names::QUEUE_GROUP.into()).await?)
    }

    /// The client's buffer has no limit in bytes, so nothing is left to wait in it: each message is
    /// admitted, handed on or refused at once, and the first two are bounded.
    async fn take_requests(self: Arc<Self>, mut requests: Subscriber) -> Result<()> {
        loop {
            let mut moving = std::pin::pin!(async {
                self.bus.connection.lame_duck().await;
                // The pool's workers must not all be out of the group at the same moment.
                tokio::time::sleep(Duration::from_millis(fastrand::u64(..1000))).await;
            });
            loop {
                tokio::select! {
                    Some(message) = requests.next() => self.take(message).await,
                    () = &mut moving => break,
                    () = self.shutdown.stop.cancelled() => break,
                }
            }
            for message in self.bus.connection.leave(requests).await {
                self.take(message).await;
            }
            if self.shutdown.stop.is_cancelled() {
                return Ok(());
            }
            self.bus.connection.client.force_reconnect().await?;
            requests = self.join_group().await?;
        }
    }

    async fn take(self: &Arc<Self>, message: Message) {
        let Some(reply) = self.bus.reply_subject(&message) else { return };
        let incoming = Incoming::new(&self.executor, &message, reply, Instant::now());
        drop(message);
        match intake::admit(&self.executor.pipeline, &incoming.call) {
            Ok(admission) => self.spawn_request(admission, incoming),
            Err(busy) => self.refuse(incoming, busy, None).await,
        }
    }

    fn take_from_peer(self: &Arc<Self>, incoming: Incoming) -> bool {
        if self.shutdown.stop.is_cancelled() {
            return false;
        }
        let admitted = intake::admit(&self.executor.pipeline, &incoming.call);
        admitted.map(|admission| self.spawn_request(admission, incoming)).is_ok()
    }

    fn spawn_request(self: &Arc<Self>, admission: Admission, incoming: Incoming) {
        self.shutdown.tasks.spawn(self.clone().run_request(admission, incoming));
    }

    async fn run_request(self: Arc<Self>, admission: Admission, incoming: Incoming) {
        let answering = self.executor.answer(admission, &incoming.call, incoming.headers.as_ref());
        let Some(outcome) = incoming.cancellable.run(answering).await else {
            return self.fail(&incoming, Error::cancelled()).await;
        };
        match outcome {
            Ok(answered) => match answered.answer.error().filter(|error| error.code == ErrorCode::Busy) {
                Some(busy) => self.refuse(incoming, busy.clone(), answered.max_wait).await,
                None => self.respond(&incoming, answered).await,
            },
            Err(Interrupted::Stopping) => {
                let busy = Error::busy("the worker is stopping; send the request again", Duration::ZERO);
                self.refuse(incoming, busy, None).await
            }
            Err(Interrupted::Crashed) => {
                self.fail(&incoming, Error::internal("the worker failed; send the request again")).await
            }
        }
    }

    /// The caller gets `busy` only if no peer takes the request.
    async fn refuse(self: &Arc<Self>, incoming: Incoming, busy: Error, max_wait: Option<Duration>) {
        self.handoff.room.refused(max_wait);
        let Some(permit) = self.handoff.reserve(&incoming) else { return self.fail(&incoming, busy).await };
        let requests = self.clone();
        self.shutdown.tasks.spawn(async move {
            if !requests.handoff.hand_off(&incoming, max_wait).await {
                requests.fail_in_round(incoming, busy).await;
            }
            drop(permit);
        });
    }

    async fn fail(&self, incoming: &Incoming, error: Error) {
        self.respond(incoming, Answered::failure(incoming.id(), error)).await;
    }

    async fn fail_in_round(&self, mut incoming: Incoming, busy: Error) {
        let refusal = Answered::failure(incoming.id(), busy);
        if let Some(since) = self.handoff.room.pool_full_since() {
            // The body is part of the client's read buffer, which cannot be reused while it is held.
            incoming.call.body = Bytes::new();
            let rounds = since.elapsed().div_duration_f64(REFUSAL_ROUND).ceil();
            tokio::time::sleep_until((since + REFUSAL_ROUND.mul_f64(rounds)).into()).await;
        }
        self.respond(&incoming, refusal).await;
    }

    async fn respond(&self, incoming: &Incoming, answered: Answered) {
        let Answered { mut answer, accept_object, objects, .. } = answered;
        // A request that was cancelled while it was being refused must not be sent again.
        if incoming.cancellable.leave() && answer.error().is_some() {
            answer = Answer::failure(answer.id(), Error::cancelled());
            let sent_at_us = microseconds(async_nats::datetime::now() - incoming.call.arrived.elapsed());
            let objects = &self.executor.objects;
            objects.delete_used(&objects.named(&incoming.call, sent_at_us).await).await;
        }
        let span =
            trace::sending(info_span!(parent: &incoming.call.span, "send", otel.kind = "producer"), "send");
        trace::note(&span, "messaging.destination.temporary", true);
        let encoding = encoding(incoming.headers.as_ref());
        let mut body = encoding.encode(&answer);
        let room = self.bus.body_room();
        if body.len() > room {
            let stored = if accept_object {
                self.executor.objects.put_reply(&body).await
            } else {
                Err(message::too_large(body.len(), room))
            };
            body = match stored {
                Ok(object) => encoding.encode(&Pointer { id: answer.id().to_owned(), object }),
                Err(error) => {
                    answer = Answer::failure(answer.id(), error);
                    encoding.encode(&answer)
                }
            };
        }
        if answer.error().is_none() {
            self.executor.objects.delete_used(&objects).await;
        }
        self.executor.record(&answer, &incoming.call);
        self.bus.publish(&incoming.reply, body, answer.error(), encoding).await;
    }
}
