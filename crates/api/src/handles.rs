//! What a caller holds of a live stream: its options, the half that takes audio, and the half that gives events.

use tokio::sync::mpsc;
use whisperq_protocol::{LiveEvent, Options, SAMPLE_RATE, SampleEncoding, live};

use crate::Error;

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

/// Takes a live stream's audio. Dropping it ends the audio, and the last events follow.
#[derive(Debug)]
pub struct LiveAudio(pub(crate) mpsc::Sender<Input>);

/// Gives a live stream's events. Dropping it cancels the stream.
#[derive(Debug)]
pub struct LiveEvents(pub(crate) mpsc::UnboundedReceiver<Result<LiveEvent, Error>>);

impl LiveAudio {
    /// Adds any number of bytes, and waits while a minute of audio is not yet final. An error means that the stream is
    /// over, and [`LiveEvents`] has the cause.
    pub async fn send(&mut self, samples: &[u8]) -> Result<(), Error> {
        for piece in samples.chunks(PIECE_BYTES) {
            self.pass(Input::Audio(piece.to_vec())).await?;
        }
        Ok(())
    }

    /// Ends the utterance after the audio so far.
    pub async fn commit(&mut self) -> Result<(), Error> {
        self.pass(Input::Commit).await
    }

    async fn pass(&self, input: Input) -> Result<(), Error> {
        self.0.send(input).await.map_err(|_| Error::unavailable("the stream is over"))
    }
}

impl LiveEvents {
    /// `None` after `Done` or an error. `seq` goes on counting when the stream resumes. No event is lost if the future
    /// is dropped.
    pub async fn next(&mut self) -> Option<Result<LiveEvent, Error>> {
        self.0.recv().await
    }
}
