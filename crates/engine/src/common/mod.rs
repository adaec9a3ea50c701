//! What every family implements, and the parts that their engines share.

mod compression;
mod family;
mod mel_filters;
pub mod memory;
mod settings;
mod setup;
pub mod spectrogram;

pub use compression::compression_ratio;
pub use family::{BatchedEngine, EngineLoader, PreparedModel, Shape, Verdict};
pub use mel_filters::mel_filters;
pub use settings::{EngineKind, Memory, ModelSettings, Settings};
pub use setup::Setup;
