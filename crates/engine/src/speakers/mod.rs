//! The speaker models: pyannote's segmentation 3.0 finds up to three voices in ten seconds, and CAM++ makes a voice's print.
//!
//! Both are written once over the operations in `layers`, which `cpu` and `graph` run.

mod archive;
mod cpu;
mod embedding;
mod engine;
mod features;
mod files;
mod graph;
mod layers;
mod pieces;
mod segmentation;
#[cfg(test)]
mod tests;

pub use engine::load_speakers;
pub use files::SpeakerFiles;
