//! What the speaker models find in a stretch of audio.

use std::ops::Range;
use std::sync::Arc;

use crate::Fault;

/// Finds the voices in audio, synchronously and on the thread that loaded it.
pub trait VoiceEngine {
    fn device(&self) -> String;

    /// The samples that are worth running together.
    fn step_samples(&self) -> usize;

    /// Each stretch's pieces, by their starts. A result does not depend on the other stretches.
    fn run(&mut self, stretches: &[Arc<[f32]>]) -> Result<Vec<Vec<Piece>>, Fault>;

    /// Does all the work for so many samples of speech, to time it.
    fn warm_up(&mut self, samples: usize) -> Result<(), Fault>;
}

/// Up to two seconds of one voice.
#[derive(Clone, Default, PartialEq)]
pub struct Piece {
    /// In seconds.
    pub time: Range<f64>,
    /// The windows that heard the piece, with the voice that each took it for.
    pub heard_as: Vec<LocalVoice>,
    /// An embedding of unit length. Empty if the voice is hardly ever alone in the piece.
    pub print: Vec<f32>,
    /// The seconds that the print was made from.
    pub alone_s: f32,
}

/// Leaves out the print, so that it cannot reach a log.
impl std::fmt::Debug for Piece {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("Piece").field("time", &self.time).finish_non_exhaustive()
    }
}

/// A voice as one window tells it from the others in that window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LocalVoice {
    /// The window's first sample.
    pub window: usize,
    pub voice: usize,
}
