//! Log-mel spectrograms, as far as all models have them in common.

use std::sync::Arc;

use rayon::prelude::*;
use realfft::{RealFftPlanner, RealToComplex};
use whisperq_model::HOP;

/// Samples in a frame.
pub const FRAME: usize = 400;
const FRAMES_PER_TASK: usize = 64;

pub struct Filterbank {
    fft: Arc<dyn RealToComplex<f32>>,
    window: Vec<f32>,
    /// Each filter's first bin and its weights from there; nearly all others are zero.
    filters: Vec<(usize, Vec<f32>)>,
}

impl Filterbank {
    /// `window` has `FRAME` weights. `filters` has a row for each mel bin, with a weight for each of the FFT's.
    pub fn new(fft_size: usize, window: Vec<f32>, filters: &[f32]) -> Self {
        let trim = |weights: &[f32]| {
            let first = weights.iter().position(|weight| *weight != 0.0).unwrap_or(0);
            let last = weights.iter().rposition(|weight| *weight != 0.0).unwrap_or(0);
            (first, weights[first..=last].to_vec())
        };
        let fft = RealFftPlanner::new().plan_fft_forward(fft_size);
        Self { filters: filters.chunks(fft.complex_len()).map(trim).collect(), fft, window }
    }

    pub fn bins(&self) -> usize {
        self.filters.len()
    }

    /// Fills each row with its frame's energies.
    pub fn fill(&self, signal: &[f32], energies: &mut [f32]) {
        self.fill_prepared(signal, energies, |_| {});
    }

    /// As `fill`. `prepare` may change each frame before it is weighted.
    pub fn fill_prepared(&self, signal: &[f32], energies: &mut [f32], prepare: impl Fn(&mut [f32]) + Sync) {
        energies.par_chunks_mut(FRAMES_PER_TASK * self.bins()).enumerate().for_each(|(task, energies)| {
            let mut input = self.fft.make_input_vec();
            let mut spectrum = self.fft.make_output_vec();
            let mut scratch = self.fft.make_scratch_vec();
            let mut power = vec![0.0; spectrum.len()];
            let frames = signal[task * FRAMES_PER_TASK * HOP..].windows(FRAME).step_by(HOP);
            for (frame, energies) in frames.zip(energies.chunks_mut(self.bins())) {
                input[..FRAME].copy_from_slice(frame);
                prepare(&mut input[..FRAME]);
                input.iter_mut().zip(&self.window).for_each(|(sample, weight)| *sample *= weight);
                input[FRAME..].fill(0.0);
                self.fft
                    .process_with_scratch(&mut input, &mut spectrum, &mut scratch)
                    .expect("the plan made these buffers");
                power.iter_mut().zip(&spectrum).for_each(|(out, bin)| *out = bin.norm_sqr());
                for (out, (first, weights)) in energies.iter_mut().zip(&self.filters) {
                    *out = weights.iter().zip(&power[*first..]).map(|(weight, power)| weight * power).sum();
                }
            }
        });
    }
}
