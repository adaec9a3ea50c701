//! The two models' inputs.

use whisperq_model::HOP;

use super::layers::INSTANCE_NORM_EPSILON;
use crate::common::spectrogram::{FRAME, Filterbank};

pub const BINS: usize = 80;
const FFT: usize = 512;
const PREEMPHASIS: f32 = 0.97;

/// Kaldi's filter banks.
pub struct Banks(Filterbank);

impl Banks {
    pub fn new() -> Self {
        let mel = |hz: f32| (1.0 + hz / 700.0).ln();
        let spacing = (mel(8000.0) - mel(20.0)) / (BINS + 1) as f32;
        let filter = |bin: usize| {
            let peak = mel(20.0) + (bin + 1) as f32 * spacing;
            (0..=FFT / 2).map(move |line| {
                (1.0 - (mel(16_000.0 * line as f32 / FFT as f32) - peak).abs() / spacing).max(0.0)
            })
        };
        let povey = |at: usize| (std::f32::consts::PI * at as f32 / (FRAME - 1) as f32).sin().abs().powf(1.7);
        Self(Filterbank::new(
            FFT,
            (0..FRAME).map(povey).collect(),
            &Vec::from_iter((0..BINS).flat_map(filter)),
        ))
    }

    /// The frames that so many samples give.
    pub fn frames(samples: usize) -> usize {
        (samples + HOP).saturating_sub(FRAME) / HOP
    }

    /// Each bin's log energies, less their mean. A channel of zeros follows each, since the kernels take pairs.
    pub fn of(&self, samples: &[f32]) -> Vec<f32> {
        let frames = Self::frames(samples.len());
        let mut levels = vec![0.0; frames * BINS];
        self.0.fill_prepared(samples, &mut levels, |frame| {
            let offset = (1.0 - PREEMPHASIS) * frame.iter().sum::<f32>() / FRAME as f32;
            // The window is zero at the first sample.
            for at in (1..FRAME).rev() {
                frame[at] -= PREEMPHASIS * frame[at - 1] + offset;
            }
        });
        let mut means = [0.0; BINS];
        for row in levels.chunks_mut(BINS) {
            for (level, mean) in row.iter_mut().zip(&mut means) {
                *level = level.max(f32::EPSILON).ln();
                *mean += *level / frames as f32;
            }
        }
        levels.iter().zip(means.iter().cycle()).flat_map(|(level, mean)| [level - mean, 0.0]).collect()
    }
}

/// The samples with zeros up to `length`, at a mean of 0 and a variance of 1.
pub fn standardised(samples: &[f32], length: usize) -> Vec<f32> {
    let mut window = samples.to_vec();
    window.resize(length, 0.0);
    let mean = (window.iter().copied().map(f64::from).sum::<f64>() / length as f64) as f32;
    window.iter_mut().for_each(|sample| *sample -= mean);
    let inverse =
        1.0 / (crate::ops::tensor::dot(&window, &window) / length as f32 + INSTANCE_NORM_EPSILON).sqrt();
    window.iter_mut().for_each(|sample| *sample *= inverse);
    window
}
