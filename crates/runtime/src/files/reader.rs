//! Decodes and converts a recording a little ahead of its session, so that the three stages can run on different cores.

use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tracing::{Instrument, info_span};
use whisperq_audio::Recording;
use whisperq_protocol::Error;

use crate::pipeline::Permits;

/// A slice of decoding ends after about this long, so that costly audio neither holds up others nor outlives its request.
const DECODING_SLICE: Duration = Duration::from_millis(25);
/// The stretches that may wait for a session. Decoding them takes about as long as detecting the voice in a window.
pub const READ_AHEAD: usize = 3;

/// A stretch at 16 kHz: pieces of audio, each with its channels.
#[derive(Default)]
pub struct Samples {
    pub pieces: Vec<Vec<Vec<f32>>>,
    pub is_last: bool,
}

/// The most memory that `read` holds, beyond the `held` samples of each channel that a session is charged for.
pub fn working_bytes(recording: &Recording, held: usize) -> usize {
    // Each stage has one stretch in hand, and one waits between the first two.
    recording.working_bytes(3, READ_AHEAD + 2, held)
}

/// Returns the decoder's warnings, once the last samples are sent.
pub async fn read(
    recording: Recording,
    permits: &Permits,
    samples: mpsc::Sender<Samples>,
) -> Result<Vec<String>, Error> {
    let Recording { mut decoder, mut converter } = recording;
    let (sender, mut stretches) = mpsc::channel(1);
    let decode = async move {
        loop {
            let stretch;
            (stretch, decoder) = permits
                .run(move || {
                    let began = Instant::now();
                    Ok((decoder.read(|| began.elapsed() < DECODING_SLICE)?, decoder))
                })
                .await?;
            let is_last = stretch.is_last;
            if sender.send(stretch).await.is_err() || is_last {
                return Ok(decoder.into_warnings());
            }
        }
    };
    let convert = async move {
        while let Some(stretch) = stretches.recv().await {
            let is_last = stretch.is_last;
            let pieces;
            (pieces, converter) = permits.run(move || Ok((converter.convert(stretch)?, converter))).await?;
            let _ = samples.send(Samples { pieces, is_last }).await;
        }
        Ok(())
    };
    let both = futures_util::future::try_join(decode, convert);
    both.instrument(info_span!("decode")).await.map(|(warnings, ())| warnings)
}
