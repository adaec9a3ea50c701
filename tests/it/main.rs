//! The real binary against a real `nats-server`, which each test starts for itself.
//! `NATS_SERVER` names another server binary, and `WHISPERQ_LONG=1` runs the long forms.

mod access;
mod accuracy;
mod chaos;
mod commands;
mod common;
mod formats;
mod hub;
mod jobs;
mod languages;
mod lifecycle;
mod models;
mod objects;
mod overload;
mod parakeet;
mod recordings;
mod released;
mod requests;
mod several_models;
mod skipped;
mod timeline;
