//! whisperq's decisions, as state machines and pure functions. Nothing here does I/O or reads a clock.
//!
//! A `session` wires the stages that turn one recording into text: `voice`, `cut`, `plan`, `join` and `style`. They know
//! nothing of one another, pass on the types in `data`, and apply the rules in `quality`. `speakers` says who
//! said it, `transcript` gathers the text, and `schedule` chooses which windows run next.

#![doc(hidden)]

mod cut;
mod data;
mod join;
mod plan;
mod quality;
pub mod schedule;
pub mod session;
pub mod speakers;
pub mod streams;
mod style;
mod text_language;
pub mod transcript;
mod voice;
