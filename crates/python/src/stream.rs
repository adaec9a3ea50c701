//! A live stream. Each method starts a task.

use std::sync::Arc;

use pyo3::prelude::*;
use tokio::sync::Mutex;
use whisperq::protocol::LiveEventKind;
use whisperq::{Error, LiveAudio, LiveEvents};

use crate::events::{Payload, Task, post, spawn};

#[pyclass(frozen, module = "whisperq._native")]
pub struct Stream {
    /// `None` once the audio has ended.
    audio: Arc<Mutex<Option<LiveAudio>>>,
    events: parking_lot::Mutex<Option<LiveEvents>>,
}

impl Stream {
    pub fn new((audio, events): (LiveAudio, LiveEvents)) -> Self {
        Self { audio: Mutex::new(Some(audio)).into(), events: Some(events).into() }
    }
}

#[pymethods]
impl Stream {
    /// Posts each event as an update. Cancelling this cancels the stream.
    fn follow(&self, task: u64) -> PyResult<Task> {
        let events = self.events.lock().take();
        spawn(task, async move {
            let mut events = events.ok_or_else(|| Error::invalid("the stream is followed already"))?;
            loop {
                let event = events.next().await;
                let event =
                    event.ok_or_else(|| Error::unavailable("the stream has ended before its `done`"))??;
                post(task, "update", Payload::json(&event));
                if matches!(event.kind, LiveEventKind::Done { .. }) {
                    return Ok(Payload::json(&()));
                }
            }
        })
    }

    /// `None` is a commit.
    fn send(&self, task: u64, samples: Option<&[u8]>) -> PyResult<Task> {
        let samples = samples.map(<[u8]>::to_vec);
        let audio = self.audio.clone();
        spawn(task, async move {
            match (&mut *audio.lock().await, samples) {
                (None, _) => return Err(Error::invalid("the stream's audio has ended")),
                (Some(audio), Some(samples)) => audio.send(&samples).await?,
                (Some(audio), None) => audio.commit().await?,
            }
            Ok(Payload::json(&()))
        })
    }

    fn end(&self, task: u64) -> PyResult<Task> {
        let audio = self.audio.clone();
        spawn(task, async move {
            *audio.lock().await = None;
            Ok(Payload::json(&()))
        })
    }
}
