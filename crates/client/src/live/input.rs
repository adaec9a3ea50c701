//! What a caller gives a live stream: its options, and then audio and commits.

use whisperq_protocol::{Options, SAMPLE_RATE, SampleEncoding, live};

/// Audio is passed on in pieces of at most this many bytes.
pub const PIECE_BYTES: usize = 32 << 10;

/// What a live stream's audio is like, and what is wanted of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LiveOptions {
    /// The default is 16-bit integers.
    pub encoding: SampleEncoding,
    /// The default is 16000.
    pub sampling_rate: u32,
    /// Channels are interleaved, and each is transcribed apart. The default is 1.
    pub channels: u16,
    /// False gives only final text, and costs far less.
    pub partials: bool,
    /// The pause that ends an utterance, by default 500. With 0, only a commit or the longest window does.
    pub silence_ms: u64,
    /// The language, the model and the other fields that streams share with requests.
    pub options: Options,
}

impl Default for LiveOptions {
    fn default() -> Self {
        Self {
            encoding: SampleEncoding::default(),
            sampling_rate: SAMPLE_RATE as u32,
            channels: 1,
            partials: true,
            silence_ms: live::SILENCE_MS,
            options: Options::default(),
        }
    }
}

pub enum Input {
    Audio(Vec<u8>),
    Commit,
}
