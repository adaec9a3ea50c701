//! Request-reply in the queue group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::{Message, Subscriber};
use futures_util::{FutureExt, StreamExt};

use super::connection::PATIENCE;
use super::{Worker, message};
use crate::pipeline::{Admission, Call, new_id};
use crate::protocol::request::peek_id;
use crate::protocol::{Answer, Error, names};
use crate::schedule::Class;

impl Worker {
    pub(super) async fn join_group(&self) -> Result<Subscriber> {
        let subject = names::transcribe(&self.settings.nats.prefix);
        Ok(self.connection.client.queue_subscribe(subject, names::QUEUE_GROUP.into()).await?)
    }

    /// The client buffers messages without a limit in bytes, so each is admitted or refused at once.
    pub(super) async fn take_requests(self: Arc<Self>, mut requests: Subscriber) {
        while let Some(Some(message)) = self.stop.run_until_cancelled(requests.next()).await {
            self.take(message).await;
        }
        // What the server has already sent is still answered.
        let _ = requests.drain().await;
        while let Ok(Some(message)) = tokio::time::timeout(PATIENCE, requests.next()).await {
            self.take(message).await;
        }
    }

    async fn take(self: &Arc<Self>, message: Message) {
        let arrived = Instant::now();
        let Some(subject) = &message.reply else {
            return tracing::warn!("dropped a message without a reply subject; send it as a request");
        };
        if !self.may_publish_to(subject) {
            return;
        }
        let call = message::call(&message, arrived);
        match self.pipeline.admit(Class::Request, &call) {
            Ok(admission) => drop(self.tasks.spawn(self.clone().run(admission, call, message))),
            Err(busy) => self.respond(&message, refusal(&message, busy), arrived).await,
        }
    }

    async fn run(self: Arc<Self>, admission: Admission, call: Call, message: Message) {
        let arrived = call.arrived;
        let work = std::panic::AssertUnwindSafe(self.pipeline.answer(admission, call)).catch_unwind();
        let answer = match self.abandon.run_until_cancelled(work).await {
            Some(Ok(answer)) => answer,
            None if !self.pipeline.runner.is_dead() => refusal(
                &message,
                Error::busy("the worker is stopping; send the request again", Duration::ZERO),
            ),
            _ => refusal(&message, Error::internal("the worker failed; send the request again")),
        };
        self.respond(&message, answer, arrived).await;
    }

    async fn respond(&self, message: &Message, answer: Answer, arrived: Instant) {
        let encoding = message::encoding(message);
        let (answer, body) = self.fit(answer, encoding);
        message::record(&answer, arrived);
        if let Some(subject) = &message.reply {
            self.publish(subject, body, answer.error(), encoding).await;
        }
    }
}

fn refusal(message: &Message, error: Error) -> Answer {
    let id = peek_id(&message.payload, message::header(message, names::OPTIONS));
    Answer::failure(id.unwrap_or_else(new_id), error)
}
