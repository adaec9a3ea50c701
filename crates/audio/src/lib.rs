//! From a caller's bytes to samples at 16 kHz, as a stream, and where in them there may be a voice.
//!
//! `decode` gives blocks, `resample` brings them to one rate, and `mix` makes them mono. All calls block.

#![doc(hidden)]

mod decode;
pub mod echo;
pub mod level;
pub mod live;
mod mix;
mod recording;
mod resample;
pub mod silero;
mod spectrum;
pub mod turns;
pub mod vad;

use whisperq_protocol::Error;

pub use decode::limits::{Limits, Unopened};
pub use decode::{Ffmpeg, Sound, Source, Track, begins_format, is_media};
pub use recording::Recording;

/// All the samples of a short file that is decoded in process, in mono.
pub fn samples(file: impl Into<bytes::Bytes>) -> Result<Vec<f32>, Error> {
    let sound = Sound::File(Source::Bytes(file.into()));
    let opened = Recording::open(&sound, Track::default(), false, &Limits::GENEROUS, None);
    opened.map_err(Unopened::into_error)?.samples_up_to(f64::MAX)
}
