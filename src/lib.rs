//! Speech to text, in this process with a [`Transcriber`], or on a pool of NATS workers with a [`client`].
//!
//! A program that only calls a pool can depend on `whisperq-client`, which builds without whisper.cpp.
//! `docs/architecture.md` shows the crates under this one.

#![warn(missing_docs)]

mod cli;
mod gateway;
mod http;
mod nats;
mod settings;
mod telemetry;

pub use cli::run;
#[doc(hidden)]
pub use whisperq_api::Transcribe;
pub use whisperq_api::{Error, LiveAudio, LiveEvents, LiveOptions};
pub use whisperq_protocol::Options;
pub use whisperq_runtime::{Audio, Transcriber, TranscriberBuilder};

/// What the Python package needs besides the public items.
#[doc(hidden)]
pub mod embedding {
    pub use crate::cli::run_as;
    pub use crate::nats::admin::Admin;
    pub use crate::settings::Settings;
}

/// Calls a pool of workers. [`whisperq_client`] has an example.
pub mod client {
    pub use whisperq_client::{Client, Error, Job, LiveAudio, LiveEvents, LiveOptions, Options};
}

/// What travels between callers and workers. `docs/protocol.md` describes the same on the wire.
pub mod protocol {
    pub use whisperq_protocol::{
        Channels, Chunk, Error, ErrorCode, KnownSpeaker, LiveEvent, LiveEventKind, Paragraph, Priority,
        Progress, Reply, SampleEncoding, SkipReason, Skipped, Speaker, SpeakerState, Speakers, Statistics,
        SubtitleOptions, Subtitles, Task, Timings, Turn, Utterance, Word,
    };
}
