//! OpenAI's `stream=true`: server-sent events as a file's chunks finish.

use std::convert::Infallible;
use std::sync::Arc;

use axum::http::HeaderMap;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, future, stream};
use serde_json::json;
use tokio::fs::File;
use tokio::sync::mpsc;
use tracing::Instrument;
use whisperq_core::transcript::append;
use whisperq_protocol::{Chunk, Progress, Reply, Task};

use super::bodies::{StreamEvent, Transcription};
use super::form::Form;
use crate::gateway::common::{Failure, Gateway, Permit, annotated};

enum Update {
    Progress(Progress),
    End(Result<Box<Reply>, Failure>),
}

/// What has been sent.
struct Deltas {
    form: Form,
    task: Task,
    text: String,
    chunks: usize,
    /// The `seq` of the last progress message before any was lost.
    seq: u64,
}

/// A refusal still has its status, because the response begins with the worker's first update.
pub async fn stream(
    gateway: Arc<Gateway>,
    permit: Permit,
    file: File,
    form: Form,
    task: Task,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let options = form.options(task);
    let (sender, mut received) = mpsc::unbounded_channel();
    // The request runs as part of the response, so that it is cancelled if the caller leaves.
    let request = async move {
        let reply = gateway
            .transcribe(file, options, &headers, |progress| drop(sender.send(Update::Progress(progress))))
            .await;
        drop((sender.send(Update::End(reply.map(Box::new))), permit));
    };
    let request = stream::once(request.in_current_span()).filter_map(|()| future::ready(None));
    let mut updates =
        stream::select(request, stream::poll_fn(move |context| received.poll_recv(context))).boxed();
    let first = match updates.next().await {
        Some(Update::End(Err(failure))) => return Err(failure),
        first => first,
    };
    let id = first.as_ref().and_then(Update::id);
    let warnings = form.warnings.clone();
    let mut deltas = Deltas { form, task, text: String::new(), chunks: 0, seq: 0 };
    let events =
        stream::iter(first).chain(updates).flat_map(move |update| stream::iter(deltas.events(update)));
    let events = events.map(|event| Ok::<_, Infallible>(Event::default().data(json!(event).to_string())));
    let response = ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default()));
    Ok(annotated(response.into_response(), id.as_deref(), &warnings))
}

impl Update {
    fn id(&self) -> Option<String> {
        match self {
            Self::Progress(progress) => Some(progress.id.clone()),
            Self::End(reply) => reply.as_ref().ok().map(|reply| reply.id.clone()),
        }
    }
}

impl Deltas {
    fn events(&mut self, update: Update) -> Vec<StreamEvent> {
        match update {
            // After a lost message, the rest comes from the reply.
            Update::Progress(progress) if progress.seq != self.seq + 1 => Vec::new(),
            Update::Progress(progress) => {
                self.seq += 1;
                self.add(&progress.chunks)
            }
            Update::End(Ok(reply)) => {
                let mut events = self.add(reply.chunks.get(self.chunks..).unwrap_or_default());
                let Transcription { logprobs, verbose, .. } =
                    Transcription::new(&reply, self.task, &self.form.response);
                let text = self.text.clone();
                let warnings = [&self.form.warnings[..], &reply.warnings].concat();
                events.push(StreamEvent::Done { text, warnings, logprobs, verbose: verbose.map(Box::new) });
                events
            }
            Update::End(Err(failure)) => {
                vec![StreamEvent::Error { error: (&failure).into() }]
            }
        }
    }

    fn add(&mut self, chunks: &[Chunk]) -> Vec<StreamEvent> {
        self.chunks += chunks.len();
        let delta = |chunk: &Chunk| StreamEvent::Delta { delta: append(&mut self.text, &chunk.text) };
        chunks.iter().map(delta).collect()
    }
}
