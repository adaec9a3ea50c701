//! Parakeet's forward pass, and the interface of the back ends that run it.

pub mod forward;
pub mod weights;

use std::sync::Arc;

use whisperq_model::{Fault, Spectrogram};

use super::model::frames::{MAX_FRAMES, halved};
use weights::Product;

/// A window's frames, each as wide as the joint network.
pub type Encoded = Vec<f32>;

pub trait Backend {
    fn encode(&mut self, windows: &[Arc<Spectrogram>]) -> Result<Vec<Encoded>, Fault>;

    /// Does one part of `encode`. Parts count from 0, and the last returns the result.
    fn encode_part(
        &mut self,
        windows: &[Arc<Spectrogram>],
        _part: usize,
    ) -> Result<Option<Vec<Encoded>>, Fault> {
        self.encode(windows).map(Some)
    }

    /// Gives a row of outputs for each of `rows`.
    fn multiply(&mut self, product: Product, rows: &[f32]) -> Result<Vec<f32>, Fault>;

    /// The most frames that `encode` needs memory for at once.
    fn pass_frames(&self) -> usize {
        MAX_FRAMES
    }
}

pub fn encoded_frames(spectrogram: &Spectrogram) -> usize {
    halved(spectrogram.frames(), 3)
}
