//! What travels between callers and workers. `docs/protocol.md` describes the same on the wire.

mod error;
pub(crate) mod language;
pub(crate) mod names;
pub(crate) mod options;
mod reply;
pub(crate) mod request;
pub(crate) mod value;

pub use error::{Error, ErrorCode};
pub(crate) use error::{header_line, quoted};
pub use options::{Channels, Subtitles, Task};
pub(crate) use reply::{Answer, Encoding, Pointer, Results};
pub use reply::{Chunk, Progress, Reply, Timings, Word};

/// Every stage after decoding works on mono samples at this rate.
pub(crate) const SAMPLE_RATE: usize = 16_000;

/// The length of a number of samples, in seconds.
pub(crate) fn seconds(samples: usize) -> f64 {
    samples as f64 / SAMPLE_RATE as f64
}
