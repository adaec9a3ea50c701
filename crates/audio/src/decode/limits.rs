//! The limits on audio, and the errors for what cannot be decoded.

use std::time::Duration;

use whisperq_protocol::{Error, ErrorCode};

const RATES: std::ops::RangeInclusive<usize> = 1000..=384_000;
const MAX_CHANNELS: usize = 32;
/// Codecs add up to this much to a recording that is just at the limit.
pub const PADDING: Duration = Duration::from_millis(250);

pub const NO_AUDIO: &str = "the input holds no audio: it has no samples that can be decoded";
pub const DAMAGED: &str = "the file is cut off or damaged, so words may be missing";
pub const NO_TRACK: &str = "the file has no audio track";
pub const UNDECODABLE: &str = "this is not audio, or it is too damaged to decode";

#[derive(Clone, Debug, Default)]
pub struct Limits {
    pub min_audio: Duration,
    pub max_audio: Duration,
    /// The most that ffmpeg may write for one request.
    pub max_object_bytes: usize,
}

impl Limits {
    /// For audio that no caller sent.
    pub const GENEROUS: Self =
        Self { min_audio: Duration::ZERO, max_audio: Duration::from_secs(14_400), max_object_bytes: 1 << 30 };
}

pub enum Unopened {
    Refused(Error),
    /// ffmpeg may be able to read the file. The error is for a worker without ffmpeg.
    Foreign(Error),
}

impl Unopened {
    pub(super) fn foreign(codec: &str) -> Self {
        Self::Foreign(bad_audio(format!(
            "{codec} audio needs ffmpeg; install it on the worker, or send WAV, FLAC, MP3, M4A, Ogg or WebM"
        )))
    }

    pub fn into_error(self) -> Error {
        let (Self::Refused(error) | Self::Foreign(error)) = self;
        error
    }
}

impl From<Error> for Unopened {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

pub fn bad_audio(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::BadAudio, message)
}

pub fn check_length(duration: f64, limits: &Limits) -> Result<(), Error> {
    match limits.max_audio.as_secs_f64() {
        limit if duration > limit + PADDING.as_secs_f64() => Err(Error::too_large(format!(
            "the audio has {duration:.1} s or more and limits.max_audio_seconds is {limit}; send it in parts"
        ))),
        _ => Ok(()),
    }
}

pub fn check_format(rate: usize, channels: usize) -> Result<(), Error> {
    if rate > *RATES.end() {
        Err(Error::too_large(format!("the sample rate is {rate} Hz and the limit is {}", RATES.end())))
    } else if channels > MAX_CHANNELS {
        Err(Error::too_large(format!("the audio has {channels} channels and the limit is {MAX_CHANNELS}")))
    } else if rate < *RATES.start() {
        Err(bad_audio(format!(
            "the sample rate is {rate} Hz, too low for speech; it is given in hertz, such as 16000"
        )))
    } else {
        Ok(())
    }
}
