//! OpenAI's `stream=true`: server-sent events as a file's chunks finish.

use std::convert::Infallible;
use std::sync::Arc;

use axum::http::HeaderMap;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, future, stream};
use serde_json::{Value, json};
use tokio::fs::File;
use tokio::sync::mpsc;
use tracing::Instrument;
use whisperq_client::Options;
use whisperq_core::transcript::append;
use whisperq_protocol::{Chunk, Progress, Reply};

use super::{Failure, Gateway, Permit, openai};

enum News {
    Progress(Progress),
    End(Result<Box<Reply>, Failure>),
}

/// What has been sent.
#[derive(Default)]
struct Deltas {
    text: String,
    chunks: usize,
    /// Of the last progress message before any was lost.
    seq: u64,
}

/// A refusal still has its status, because the response begins with the worker's first news.
pub async fn stream(
    gateway: Arc<Gateway>,
    permit: Permit,
    file: File,
    mut options: Options,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    options.return_timestamps = Some(true);
    let (sender, mut received) = mpsc::unbounded_channel();
    // The request runs as part of the response, so that it is cancelled if the caller leaves.
    let request = async move {
        let reply = gateway
            .transcribe(file, options, &headers, |progress| drop(sender.send(News::Progress(progress))))
            .await;
        drop((sender.send(News::End(reply.map(Box::new))), permit));
    };
    let request = stream::once(request.in_current_span()).filter_map(|()| future::ready(None));
    let mut news =
        stream::select(request, stream::poll_fn(move |context| received.poll_recv(context))).boxed();
    let first = match news.next().await {
        Some(News::End(Err(failure))) => return Err(failure),
        first => first,
    };
    let mut deltas = Deltas::default();
    let events = stream::iter(first).chain(news).flat_map(move |news| stream::iter(deltas.events(news)));
    let events = events.map(|event| Ok::<_, Infallible>(Event::default().data(event.to_string())));
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response())
}

impl Deltas {
    fn events(&mut self, news: News) -> Vec<Value> {
        match news {
            // After a lost message, the rest comes from the reply.
            News::Progress(progress) if progress.seq != self.seq + 1 => Vec::new(),
            News::Progress(progress) => {
                self.seq += 1;
                self.add(&progress.chunks)
            }
            News::End(Ok(reply)) => {
                let mut events = self.add(reply.chunks.get(self.chunks..).unwrap_or_default());
                events.push(
                    json!({"type": "transcript.text.done", "text": self.text, "warnings": reply.warnings}),
                );
                events
            }
            News::End(Err(failure)) => {
                vec![json!({"type": "error", "error": openai::error(&failure)["error"]})]
            }
        }
    }

    fn add(&mut self, chunks: &[Chunk]) -> Vec<Value> {
        self.chunks += chunks.len();
        let delta = |chunk: &Chunk| json!({"type": "transcript.text.delta", "delta": append(&mut self.text, &chunk.text)});
        chunks.iter().map(delta).collect()
    }
}
