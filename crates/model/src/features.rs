//! A model's input features.

use crate::Window;

/// Samples from one frame to the next.
pub const HOP: usize = 160;

/// From samples to a model's input.
pub trait FeatureExtractor: Send + Sync {
    fn bins(&self) -> usize;

    fn spectrogram(&self, samples: &[f32]) -> Spectrogram;

    /// The spectrogram of what the model is first given of a window.
    fn of_window(&self, window: &Window) -> Spectrogram {
        self.spectrogram(&window.samples)
    }

    /// The size of the spectrogram of so many samples.
    fn bytes(&self, samples: usize) -> usize {
        samples / HOP * self.bins() * size_of::<f32>()
    }
}

/// A row of mel bins for each frame.
pub struct Spectrogram {
    levels: Vec<f32>,
    bins: usize,
    pub samples: usize,
}

impl Spectrogram {
    pub fn new(levels: Vec<f32>, bins: usize, samples: usize) -> Self {
        Self { levels, bins, samples }
    }

    #[inline]
    pub fn frames(&self) -> usize {
        self.levels.len() / self.bins
    }

    #[inline]
    pub fn rows(&self) -> &[f32] {
        &self.levels
    }

    #[inline]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.levels[row * self.bins..][..self.bins]
    }
}
