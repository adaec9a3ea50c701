//! A Whisper speech-to-text worker for NATS that batches requests.
//!
//! The modules follow a request's stages, and each imports only those after it in this list:
//! `cli`, `gateway`, `client`, `nats`, `pipeline`, `schedule`, `transcript`, `audio`, `engine`,
//! `model`, `ggml`, `telemetry`, `https`, `settings`, `protocol`.

#![warn(missing_docs)]

mod audio;
mod cli;
pub mod client;
mod engine;
mod gateway;
mod ggml;
mod https;
mod model;
mod nats;
mod pipeline;
pub mod protocol;
mod schedule;
mod settings;
mod telemetry;
mod transcript;

pub use cli::run;
