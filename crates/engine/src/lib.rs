//! Windows of audio in, hypotheses out.
//!
//! `batched` and `whispercpp` are Whisper's engines and `parakeet` is Parakeet's, over `model`, `ops` and `ggml`.

#![doc(hidden)]

mod batched;
mod check;
mod environment;
#[cfg(feature = "fake")]
mod fake;
mod ggml;
pub mod https;
mod hypothesis;
mod load;
mod memory;
mod model;
mod ops;
mod parakeet;
mod settings;
mod spectrogram;
mod timing;
mod whisper;
mod whispercpp;

pub use check::{report_free_memory, report_verdict};
pub use environment::{expanded, user_cache_dir, variable};
pub use load::{Stage, load};
pub use model::{Dims, Freshness, Model, Prepared, fetch_file, is_id};
pub use settings::{EngineKind, Kernels, Memory, ModelSettings, Settings};
pub use timing::{Workload, time};
use whisper::WINDOW_SAMPLES;
use whisperq_model::{Finished as Outcome, *};

impl From<ggml::Error> for Fault {
    fn from(error: ggml::Error) -> Self {
        match error {
            ggml::Error::OutOfMemory => Self::OutOfMemory,
            other => Self::Failed(other.to_string()),
        }
    }
}
