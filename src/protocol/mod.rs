//! What travels between callers and workers. `docs/protocol.md` describes the same on the wire.

mod error;
pub(crate) mod language;
pub(crate) mod names;
pub(crate) mod options;
mod reply;
pub(crate) mod request;
pub(crate) mod value;

pub(crate) use error::quoted;
pub use error::{Error, ErrorCode};
pub(crate) use reply::{Answer, Encoding, Pointer, Results};
pub use reply::{Chunk, Reply, Timings};

/// Every stage after decoding works on mono samples at this rate.
pub(crate) const SAMPLE_RATE: usize = 16_000;

/// The length of a number of samples, in seconds.
pub(crate) fn seconds(samples: usize) -> f64 {
    samples as f64 / SAMPLE_RATE as f64
}
