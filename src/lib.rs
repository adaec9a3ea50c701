//! A speech-to-text worker for NATS that batches requests.
//!
//! Its modules are `cli`, `gateway`, `nats` and `pipeline`, each of which imports only those
//! after it. `docs/architecture.md` shows the crates under it. A program that only calls a pool can
//! depend on `whisperq-client`, which builds without whisper.cpp.

#![warn(missing_docs)]

mod cli;
mod gateway;
mod http;
mod nats;
mod pipeline;
mod settings;
mod telemetry;
mod temporary;

pub use cli::run;

/// Calls a pool of workers. [`whisperq_client`] has an example.
pub mod client {
    pub use whisperq_client::{Client, Error, Job, LiveAudio, LiveEvents, LiveOptions, Options};
}

/// What travels between callers and workers. `docs/protocol.md` describes the same on the wire.
pub mod protocol {
    pub use whisperq_protocol::{
        Channels, Chunk, Error, ErrorCode, LiveEvent, LiveEventKind, Priority, Progress, Reply,
        SampleEncoding, SkipReason, Skipped, Statistics, SubtitleOptions, Subtitles, Task, Timings,
        Utterance, Word,
    };
}
