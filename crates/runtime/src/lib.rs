//! Runs whisperq's speech models in this process, without NATS. [`Transcriber`] is the way in, and programs get it as
//! `whisperq::Transcriber`.

mod audio;
mod transcriber;

// `files` and `live` run requests and streams on what `pipeline` holds, and `runner` is the inference thread.
#[doc(hidden)]
pub mod files;
#[doc(hidden)]
pub mod live;
#[doc(hidden)]
pub mod pipeline;
#[doc(hidden)]
pub mod runner;
#[doc(hidden)]
pub mod telemetry;

pub use audio::Audio;
pub use transcriber::{Transcriber, TranscriberBuilder};
