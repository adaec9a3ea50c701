//! `whisperq transcribe` and `whisperq collect`: from files and jobs to transcripts.

mod backend;
pub mod backlog;
mod inputs;
mod local;
mod origin;
mod output;
mod pace;
mod remote;
mod targets;
pub mod transcribe;
