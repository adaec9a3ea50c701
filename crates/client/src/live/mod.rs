//! Live streams. `progress` is what outlives a worker, and `link` carries it to one worker after another.

mod input;
mod link;
mod progress;

use tokio::sync::mpsc;
use whisperq_protocol::LiveEvent;

use super::{Client, Error, unavailable};
pub use input::LiveOptions;
use input::{Input, PIECE_BYTES};
use link::Resumer;

/// How many pieces of audio may wait to be sent.
const WAITING_PIECES: usize = 16;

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
        let (audio, inputs) = mpsc::channel(WAITING_PIECES);
        let (outputs, events) = mpsc::unbounded_channel();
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
