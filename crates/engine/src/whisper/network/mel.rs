//! Whisper's log-mel spectrogram, computed only as far as there is sound.

use rayon::prelude::*;
use whisperq_model::{FeatureExtractor, HOP, Spectrogram};

use crate::common::spectrogram::{FRAME, Filterbank};
use crate::whisper::model::WINDOW_SAMPLES;

pub const FRAMES: usize = WINDOW_SAMPLES / HOP;
/// Levels are in powers of ten, and none is further than this below the loudest.
const RANGE: f32 = 8.0;
const SILENCE: f32 = -10.0;

pub struct Mel(Filterbank);

/// The number of frames that the sound reaches. A spectrogram has a row for each of them, then one row for all later
/// frames, then a row of zeros.
pub fn sounding_frames(spectrogram: &Spectrogram) -> usize {
    spectrogram.frames() - 2
}

/// Frames outside the window are zeros.
pub fn row_of(spectrogram: &Spectrogram, frame: usize) -> usize {
    let sounding = sounding_frames(spectrogram);
    if frame < FRAMES { frame.min(sounding) } else { sounding + 1 }
}

impl Mel {
    pub fn new(filters: &[f32]) -> Self {
        let hann = (0..FRAME).map(|at| (std::f32::consts::PI * at as f32 / FRAME as f32).sin().powi(2));
        Self(Filterbank::new(FRAME, hann.collect(), filters))
    }
}

impl FeatureExtractor for Mel {
    fn bins(&self) -> usize {
        self.0.bins()
    }

    fn spectrogram(&self, samples: &[f32]) -> Spectrogram {
        let frames = (samples.len() + FRAME / 2).div_ceil(HOP).min(FRAMES);
        let bins = self.bins();
        // Frames are centred on their time, over the signal mirrored at its start.
        let mirrored = (1..=FRAME / 2).rev().map(|at| samples.get(at).copied().unwrap_or(0.0));
        let mut signal: Vec<f32> = mirrored.chain(samples.iter().copied()).collect();
        signal.resize(frames * HOP + FRAME, 0.0);

        let mut levels = vec![0.0; (frames + 2) * bins];
        let (sound, beyond) = levels.split_at_mut(frames * bins);
        self.0.fill(&signal, sound);
        let level = |energy: f32| energy.max(1e-10).log2() * std::f32::consts::LOG10_2;
        sound.par_iter_mut().with_min_len(64 * bins).for_each(|value| *value = level(*value));
        let floor = (sound.iter().copied().fold(SILENCE, f32::max) - RANGE).max(SILENCE);
        let normalise = |level: f32| (level.max(floor) + 4.0) / 4.0;
        sound.iter_mut().for_each(|level| *level = normalise(*level));
        beyond[..bins].fill(normalise(SILENCE));
        Spectrogram::new(levels, bins, samples.len())
    }
}
