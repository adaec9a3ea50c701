//! Carries a stream between a caller and the pipeline of the same process, as a pool of one worker would.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use whisperq_api::{Error, Link, Transport};
use whisperq_protocol::live::{Frame, Open};
use whisperq_protocol::{self as protocol, LiveEvent, Options};

use super::{Live, Tally};
use crate::pipeline::Pipeline;

#[derive(Clone)]
pub struct InProcess(pub Arc<Pipeline>);

/// Neither channel needs a bound, since the caller stays within `max_ahead`.
pub struct Channels {
    frames: mpsc::UnboundedSender<Frame>,
    events: mpsc::UnboundedReceiver<Result<LiveEvent, Error>>,
    max_ahead: u64,
    _task: AbortOnDropHandle<()>,
}

impl Transport for InProcess {
    type Link = Channels;

    async fn open(self, opening: Value, _: Options) -> Result<Channels, Error> {
        let Self(pipeline) = self;
        if let Some(fault) = pipeline.runner.fault() {
            return Err(broken(fault).into());
        }
        let (open, live) = admit(&pipeline, &opening).await.inspect_err(Tally::refusal)?;
        let max_ahead = live.max_ahead;
        let (frames, mut received) = mpsc::unbounded_channel();
        let (sender, events) = mpsc::unbounded_channel();
        let task = tokio::spawn(async move {
            let id = open.options.id.clone().unwrap_or_default();
            let mut tally = Tally::new(&open);
            let emit = |kind, offset| {
                tally.settle(offset);
                // The caller's side numbers the events.
                drop(sender.send(Ok(LiveEvent::new(&id, 0, offset, kind))));
            };
            let received = stream::poll_fn(move |context| received.poll_recv(context)).map(Ok);
            let outcome = tokio::select! {
                outcome = live.run(&pipeline, &open, None, received, emit) => outcome,
                fault = pipeline.runner.broken() => Err(broken(fault)),
            };
            tally.end(outcome.as_ref().err());
            outcome.unwrap_or_else(|error| drop(sender.send(Err(error.into()))));
        });
        Ok(Channels { frames, events, max_ahead, _task: AbortOnDropHandle::new(task) })
    }
}

impl Link for Channels {
    fn max_ahead(&self) -> u64 {
        self.max_ahead
    }

    fn max_frame(&self) -> usize {
        usize::MAX
    }

    async fn send(&mut self, frame: Frame) -> Result<(), Error> {
        // If the stream is over, its events say why.
        let _ = self.frames.send(frame);
        Ok(())
    }

    async fn next(&mut self) -> Result<LiveEvent, Error> {
        self.events.recv().await.unwrap_or_else(|| Err(Error::unavailable("the stream's task has failed")))
    }
}

async fn admit(pipeline: &Pipeline, opening: &Value) -> Result<(Open, Live), protocol::Error> {
    let mut open = Open::from_json(opening, &pipeline.stream_defaults())?;
    // A stream cannot wait for a download once it has begun.
    pipeline.load_models_for(&open.options).await?;
    if pipeline.has_more_models_for(&open.options) {
        open.warnings.extend(pipeline.load_second_opinion().await);
    }
    let live = pipeline.admit_stream(&open)?;
    Ok((open, live))
}

/// No other worker could take the stream over, so resuming is pointless.
fn broken(fault: &str) -> protocol::Error {
    let mut error = protocol::Error::internal(fault);
    error.retryable = false;
    error
}
