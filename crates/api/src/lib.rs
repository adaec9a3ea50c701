//! What a pool's client and the in-process transcriber have in common. Programs get these items from
//! `whisperq` or `whisperq-client`.

mod error;
mod handles;
mod resume;
mod service;
mod state;

pub use error::Error;
pub use handles::{LiveAudio, LiveEvents, LiveOptions};
#[doc(hidden)]
pub use resume::{Link, Transport, open_stream};
#[doc(hidden)]
pub use service::{Transcribe, WorkerStatus};
