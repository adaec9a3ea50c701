//! OpenAI's `stream=true`: server-sent events as a file's chunks finish.

use std::convert::Infallible;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, future, stream};
use serde_json::json;
use tokio::fs::File;
use tokio::sync::mpsc;
use tracing::Instrument;
use whisperq_core::transcript::append;
use whisperq_protocol::{Chunk, Progress, Reply, Task};

use super::bodies::{Diarized, StreamEvent, Transcription};
use super::form::{Form, Format};
use crate::gateway::common::{Call, Failure, annotated};

enum Update {
    Progress(Progress),
    End(Result<Box<Reply>, Failure>),
}

/// What has been sent.
struct Deltas {
    form: Form,
    task: Task,
    text: String,
    /// The characters of the chunks so far, without spaces. Speakers divide a reply's chunks further than its progress did.
    letters: usize,
    /// The `seq` of the last progress message before any was lost.
    seq: u64,
}

/// The audio whose text a caller has had, which is counted if the caller leaves before the end.
struct Given {
    call: Call,
    seconds: f64,
}

impl Drop for Given {
    fn drop(&mut self) {
        if self.seconds > 0.0 {
            self.call.count(1, self.seconds);
        }
    }
}

/// A refusal still has its status, because the response begins with the worker's first update.
pub async fn stream(call: Call, file: File, form: Form, task: Task) -> Result<Response, Failure> {
    let options = form.options(task);
    let (sender, mut received) = mpsc::unbounded_channel();
    // The request runs as part of the response, so that it is cancelled if the caller leaves.
    let request = async move {
        let mut given = Given { call: call.clone(), seconds: 0.0 };
        let on_progress = |progress: Progress| {
            given.seconds = progress.done_s;
            drop(sender.send(Update::Progress(progress)));
        };
        let reply = call.transcribe(file, options, on_progress).await;
        given.seconds = 0.0;
        drop((call, given, sender.send(Update::End(reply.map(Box::new)))));
    };
    let request = stream::once(request.in_current_span()).filter_map(|()| future::ready(None));
    let mut updates =
        stream::select(request, stream::poll_fn(move |context| received.poll_recv(context))).boxed();
    let first = match updates.next().await {
        Some(Update::End(Err(failure))) => return Err(failure),
        first => first,
    };
    let warnings = form.warnings.clone();
    let mut deltas = Deltas { form, task, text: String::new(), letters: 0, seq: 0 };
    let events = stream::iter(first).chain(updates).flat_map(move |update| {
        // A comment, which OpenAI's clients pass over.
        let progress = update
            .progress()
            .map(|(done_s, duration)| Event::default().comment(format!("progress {done_s} {duration}")));
        let events =
            deltas.events(update).into_iter().map(|event| Event::default().data(json!(event).to_string()));
        stream::iter(events.chain(progress).map(Ok::<_, Infallible>))
    });
    let response = ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default()));
    Ok(annotated(response.into_response(), &warnings))
}

impl Update {
    /// The seconds that are done, and all of them.
    fn progress(&self) -> Option<(f64, f64)> {
        let Self::Progress(progress) = self else { return None };
        Some((progress.done_s, progress.duration?))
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
                let mut passed = 0;
                let is_sent = |chunk: &&Chunk| {
                    passed += letters(chunk);
                    passed <= self.letters
                };
                let sent = reply.chunks.iter().take_while(is_sent).count();
                let mut events = self.add(&reply.chunks[sent..]);
                if self.form.response.format() == Format::DiarizedJson {
                    events.extend(Diarized::new(&reply, self.task).segments);
                }
                let Transcription { languages, logprobs, paragraphs, verbose, .. } =
                    Transcription::new(&reply, self.task, &self.form.response);
                let text = self.text.clone();
                let warnings = [&self.form.warnings[..], &reply.warnings].concat();
                events.push(StreamEvent::Done {
                    text,
                    warnings,
                    languages,
                    logprobs,
                    paragraphs,
                    verbose: verbose.map(Box::new),
                });
                events
            }
            Update::End(Err(failure)) => {
                vec![StreamEvent::Error { error: (&failure).into() }]
            }
        }
    }

    fn add(&mut self, chunks: &[Chunk]) -> Vec<StreamEvent> {
        self.letters += chunks.iter().map(letters).sum::<usize>();
        let delta = |chunk: &Chunk| StreamEvent::Delta { delta: append(&mut self.text, &chunk.text) };
        chunks.iter().map(delta).collect()
    }
}

fn letters(chunk: &Chunk) -> usize {
    chunk.text.chars().filter(|letter| !letter.is_whitespace()).count()
}
