//! Whisper's log-mel spectrogram, computed only as far as there is sound.

use std::sync::Arc;

use rayon::prelude::*;
use realfft::{RealFftPlanner, RealToComplex};

use crate::WINDOW_SAMPLES;
use crate::model::FFT_BINS;

const FRAME: usize = 400;
const HOP: usize = 160;
pub const FRAMES: usize = WINDOW_SAMPLES / HOP;
/// Levels are in powers of ten, and none is further than this below the loudest.
const RANGE: f32 = 8.0;
const SILENCE: f32 = -10.0;
const FRAMES_PER_TASK: usize = 64;

pub struct Mel {
    fft: Arc<dyn RealToComplex<f32>>,
    hann: Vec<f32>,
    /// Each filter's first bin and its weights from there; nearly all others are zero.
    filters: Vec<(usize, Vec<f32>)>,
}

/// A row for each frame that the sound reaches, then one for every frame after it, then one of zeros.
pub struct Spectrogram {
    levels: Vec<f32>,
    bins: usize,
    pub samples: usize,
}

impl Spectrogram {
    /// The number of frames that the sound reaches.
    pub fn sounding(&self) -> usize {
        self.levels.len() / self.bins - 2
    }

    pub fn rows(&self) -> &[f32] {
        &self.levels
    }

    /// Frames outside the window are zeros.
    pub fn row_of(&self, frame: usize) -> usize {
        if frame < FRAMES { frame.min(self.sounding()) } else { self.sounding() + 1 }
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.levels[row * self.bins..][..self.bins]
    }
}

impl Mel {
    pub fn new(filters: &[f32]) -> Self {
        let trim = |weights: &[f32]| {
            let first = weights.iter().position(|weight| *weight != 0.0).unwrap_or(0);
            let last = weights.iter().rposition(|weight| *weight != 0.0).unwrap_or(0);
            (first, weights[first..=last].to_vec())
        };
        Self {
            fft: RealFftPlanner::new().plan_fft_forward(FRAME),
            hann: (0..FRAME)
                .map(|at| (std::f32::consts::PI * at as f32 / FRAME as f32).sin().powi(2))
                .collect(),
            filters: filters.chunks(FFT_BINS).map(trim).collect(),
        }
    }

    fn bins(&self) -> usize {
        self.filters.len()
    }

    /// The size of the spectrogram of so many samples.
    pub fn bytes(&self, samples: usize) -> usize {
        samples / HOP * self.bins() * size_of::<f32>()
    }

    pub fn spectrogram(&self, samples: &[f32]) -> Spectrogram {
        let frames = (samples.len() + FRAME / 2).div_ceil(HOP).min(FRAMES);
        // Frames are centred on their time, over the signal mirrored at its start.
        let mirrored = (1..=FRAME / 2).rev().map(|at| samples.get(at).copied().unwrap_or(0.0));
        let mut signal: Vec<f32> = mirrored.chain(samples.iter().copied()).collect();
        signal.resize(frames * HOP + FRAME, 0.0);

        let mut levels = vec![0.0; (frames + 2) * self.bins()];
        let (sound, beyond) = levels.split_at_mut(frames * self.bins());
        let tasks = sound.par_chunks_mut(FRAMES_PER_TASK * self.bins()).enumerate();
        let peaks = tasks.map(|(task, levels)| self.fill(&signal[task * FRAMES_PER_TASK * HOP..], levels));
        let floor = (peaks.reduce(|| SILENCE, f32::max) - RANGE).max(SILENCE);
        let normalise = |level: f32| (level.max(floor) + 4.0) / 4.0;
        sound.iter_mut().for_each(|level| *level = normalise(*level));
        beyond[..self.bins()].fill(normalise(SILENCE));
        Spectrogram { levels, bins: self.bins(), samples: samples.len() }
    }

    /// Returns the highest level.
    fn fill(&self, signal: &[f32], levels: &mut [f32]) -> f32 {
        let (mut input, mut spectrum, mut scratch) =
            (self.fft.make_input_vec(), self.fft.make_output_vec(), self.fft.make_scratch_vec());
        let mut power = [0.0; FFT_BINS];
        for (frame, levels) in signal.windows(FRAME).step_by(HOP).zip(levels.chunks_mut(self.bins())) {
            input
                .iter_mut()
                .zip(frame)
                .zip(&self.hann)
                .for_each(|((out, sample), weight)| *out = sample * weight);
            self.fft
                .process_with_scratch(&mut input, &mut spectrum, &mut scratch)
                .expect("the plan made these buffers");
            power.iter_mut().zip(&spectrum).for_each(|(out, bin)| *out = bin.norm_sqr());
            for (level, (first, weights)) in levels.iter_mut().zip(&self.filters) {
                let energy: f32 =
                    weights.iter().zip(&power[*first..]).map(|(weight, power)| weight * power).sum();
                *level = energy.max(1e-10).log2() * std::f32::consts::LOG10_2;
            }
        }
        levels.iter().copied().fold(SILENCE, f32::max)
    }
}
