//! Live streams. `progress` is what outlives a worker, and `link` carries it to one worker after another.

mod link;
mod progress;

use tokio::sync::mpsc;
use whisperq_protocol::{LiveEvent, SAMPLE_RATE, SampleEncoding, live};

use super::{Client, Error, Options, unavailable};
use link::Resumer;

/// Audio is passed on in pieces of at most this many bytes, of which so many may wait.
const PIECE_BYTES: usize = 32 << 10;
const WAITING_PIECES: usize = 16;

/// What a live stream's audio is like, and what is wanted of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LiveOptions {
    /// The default is 16-bit integers.
    pub encoding: SampleEncoding,
    /// The default is 16000.
    pub sampling_rate: u32,
    /// They are interleaved, and each is transcribed apart. The default is 1.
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

enum Input {
    Audio(Vec<u8>),
    Commit,
}

/// Takes a live stream's audio. Dropping it ends the audio, and the last events follow.
#[derive(Debug)]
pub struct LiveAudio(mpsc::Sender<Input>);

/// Gives a live stream's events. Dropping it cancels the stream.
#[derive(Debug)]
pub struct LiveEvents(mpsc::UnboundedReceiver<Result<LiveEvent, Error>>);

impl Client {
    /// Opens a live stream. If its worker stops or dies, it resumes on another, and no final is missing or doubled.
    /// `busy` is retried as for a request, and a stream that has begun waits at least a minute for a worker.
    ///
    /// ```no_run
    /// # use whisperq_client::{Client, LiveOptions, protocol::LiveEventKind};
    /// # async fn example(client: Client, samples: Vec<u8>) -> Result<(), whisperq_client::Error> {
    /// let (mut audio, mut events) = client.live(&LiveOptions::default()).await?;
    /// tokio::spawn(async move { audio.send(&samples).await });
    /// while let Some(event) = events.next().await {
    ///     if let LiveEventKind::Final(utterance) = event?.kind {
    ///         println!("{}", utterance.text);
    ///     }
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn live(&self, options: &LiveOptions) -> Result<(LiveAudio, LiveEvents), Error> {
        let ((audio, inputs), (outputs, events)) = (mpsc::channel(WAITING_PIECES), mpsc::unbounded_channel());
        let resumer = Resumer::new(self.clone(), options, inputs, outputs);
        let link = resumer.open_first().await?;
        self.cleanup.spawn(resumer.run(link));
        Ok((LiveAudio(audio), LiveEvents(events)))
    }
}

impl LiveAudio {
    /// Adds any number of bytes. It waits while a minute of audio is not yet final. An error means that the stream is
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
        self.0.send(input).await.map_err(|_| unavailable("the stream is over"))
    }
}

impl LiveEvents {
    /// `None` after `Done` or an error. `seq` goes on counting when the stream resumes. No event is lost if the future
    /// is dropped.
    pub async fn next(&mut self) -> Option<Result<LiveEvent, Error>> {
        self.0.recv().await
    }
}
