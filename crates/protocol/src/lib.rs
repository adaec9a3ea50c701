//! What travels between callers and whisperq's workers. `docs/protocol.md` describes the same on the wire.
//!
//! Hidden items are shared by whisperq's own crates, and may change in any release.

mod body;
mod error;
#[doc(hidden)]
pub mod field;
#[doc(hidden)]
pub mod front_end;
#[doc(hidden)]
pub mod language;
#[doc(hidden)]
pub mod live;
#[doc(hidden)]
pub mod names;
mod option_types;
mod options;
mod pcm;
#[doc(hidden)]
pub mod peek;
mod reply;
#[doc(hidden)]
pub mod request;
mod speakers;
#[cfg(test)]
mod tests;
#[doc(hidden)]
pub mod value;
#[doc(hidden)]
pub mod wire;

pub use error::{Error, ErrorCode};
#[doc(hidden)]
pub use error::{header_line, quoted};
pub use live::{LiveEvent, LiveEventKind, SpeakerState, Utterance};
pub use option_types::{Channels, Priority, SubtitleOptions, Subtitles, Task};
pub use options::Options;
#[doc(hidden)]
pub use options::{MAX_KEYWORD_CHARS, MAX_KEYWORDS};
pub use pcm::SampleEncoding;
#[doc(hidden)]
pub use reply::{Answer, Encoding, Heartbeat, Pointer, Results, rounded};
pub use reply::{
    Chunk, Paragraph, Progress, Reply, SkipReason, Skipped, Speaker, Statistics, Timings, Turn, Word,
};
pub use speakers::{KnownSpeaker, Speakers};
#[doc(hidden)]
pub use speakers::{MAX_KNOWN_SPEAKERS, MAX_SPEAKERS};

/// Every stage after decoding works on mono samples at this rate.
#[doc(hidden)]
pub const SAMPLE_RATE: usize = 16_000;

/// The length of a number of samples, in seconds.
#[doc(hidden)]
pub fn seconds(samples: usize) -> f64 {
    samples as f64 / SAMPLE_RATE as f64
}

/// The number of whole samples in so many seconds.
#[doc(hidden)]
pub fn samples(seconds: f64) -> usize {
    (seconds * SAMPLE_RATE as f64) as usize
}
