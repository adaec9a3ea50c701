//! The real binary against a real `nats-server`, which each test starts for itself.
//! `NATS_SERVER` names another server binary, and `WHISPERQ_LONG=1` runs the long forms.
//! `WHISPERQ_BINARY` names another build to test, such as the one from `scripts/released-binary`.

mod access;
mod accuracy;
mod cancel;
mod chaos;
mod commands;
mod common;
mod costs;
mod folders;
mod formats;
mod hub;
mod job_commands;
mod jobs;
mod languages;
mod large_stores;
mod library;
mod lifecycle;
mod live;
mod live_resuming;
mod models;
mod objects;
mod overload;
mod parakeet;
mod priority;
mod recordings;
mod recovery;
mod released;
mod requests;
mod reused_names;
mod several_models;
mod skipped;
mod speakers;
mod timeline;
mod topology;
mod transcript_files;
mod upgrade;
