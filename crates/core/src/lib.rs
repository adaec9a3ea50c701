//! whisperq's decisions, as state machines and pure functions. Nothing here does I/O or reads a clock.
//!
//! A `session` turns one recording into windows and their hypotheses into text, by the rules in
//! `quality`. `schedule` chooses which windows run next, and `transcript` gathers the text.

#![doc(hidden)]

pub mod quality;
pub mod schedule;
pub mod session;
mod text_language;
pub mod transcript;
