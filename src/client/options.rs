use serde::Serialize;

use crate::protocol::{Channels, Subtitles, Task};

/// A request's fields. What is left out takes the pool's default.
#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Options {
    /// Echoed in the reply, the log and the trace. A job's must be unique in the pool.
    pub id: Option<String>,
    /// A code or an English name; `auto` detects.
    pub language: Option<String>,
    /// Detect only among these.
    pub languages: Option<Vec<String>>,
    /// Transcribe, or translate into English.
    pub task: Option<Task>,
    /// Names and jargon, applied to every window.
    pub prompt: Option<String>,
    /// Where the fallback ladder starts.
    #[cfg_attr(test, schemars(range(min = 0, max = 1)))]
    pub temperature: Option<f64>,
    /// False gives no chunks and is faster.
    pub return_timestamps: Option<bool>,
    /// Adds words with their times.
    pub word_timestamps: Option<bool>,
    /// The longest window that long audio is cut into.
    #[cfg_attr(test, schemars(range(min = 1)))]
    pub chunk_length_s: Option<f64>,
    /// Mix the channels, or transcribe each apart.
    pub channels: Option<Channels>,
    /// Adds subtitles.
    pub subtitles: Option<Subtitles>,
    /// The deadline, from arrival.
    pub timeout_ms: Option<u64>,
    /// More headers, such as `traceparent`.
    #[serde(skip)]
    pub headers: Vec<(String, String)>,
    /// Fields as a gateway's caller gave them, for the worker to judge.
    #[cfg_attr(test, schemars(skip))]
    pub(crate) parameters: Option<serde_json::Value>,
}
