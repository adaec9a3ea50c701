//! Windows of audio in, hypotheses out.
//!
//! The layers, each of which calls only those after it:
//!
//! - `load`, `check` and `timing`, which know no family;
//! - `families`, the table that picks the family for a checkpoint;
//! - `whisper`, `parakeet` and `speakers`, which never import each other;
//! - `checkpoint` and `common`, which all families are built with;
//! - `ops` and `ggml`, which do the arithmetic.

#![doc(hidden)]

mod check;
mod checkpoint;
mod common;
mod families;
mod ggml;
mod load;
mod ops;
mod parakeet;
mod speakers;
mod timing;
mod whisper;

pub use check::{report_free_memory, report_verdict};
pub use common::{EngineKind, Memory, ModelSettings, Settings};
pub use families::Prepared;
pub use load::{Stage, load};
pub use ops::cpu::kernels::Kernels;
pub use speakers::{SpeakerFiles, load_speakers};
pub use timing::{Workload, time};
pub use whisperq_hub::Freshness;
