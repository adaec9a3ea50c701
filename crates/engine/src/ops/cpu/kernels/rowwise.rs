//! Kernels over one row: layer norm, the LSTM cell, and the summary of logits.

use std::f32::consts::LOG2_E;

use super::quantise::{BLOCK, Block};
use super::simd::Simd;

pub struct Norm {
    pub gain: Vec<f32>,
    pub bias: Vec<f32>,
}

impl Norm {
    /// The norm of one row in f32, which is slow.
    pub fn exact(&self, row: &[f32]) -> Vec<f32> {
        let mean = row.iter().sum::<f32>() / row.len() as f32;
        let inverse = 1.0
            / (row.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / row.len() as f32 + 1e-5).sqrt();
        let terms = row.iter().zip(&self.gain).zip(&self.bias);
        terms.map(|((value, gain), bias)| (value - mean) * inverse * gain + bias).collect()
    }

    pub fn apply<S: Simd>(&self, simd: S, row: &[f32], out: &mut [Block]) {
        simd.run(
            #[inline(always)]
            || {
                let (mean, inverse) = moments(simd, row);
                let [row, gain, bias] =
                    [row, &self.gain, &self.bias].map(|values| values.as_chunks::<BLOCK>().0);
                for (index, block) in out.iter_mut().enumerate() {
                    let row = &row[index];
                    let gain = &gain[index];
                    let bias = &bias[index];
                    let mut values = [0.0; BLOCK];
                    for at in 0..BLOCK {
                        values[at] = ((row[at] - mean) * inverse).mul_add(gain[at], bias[at]);
                    }
                    *block = Block::new(simd, &values);
                }
            },
        )
    }
}

/// A layer norm in place.
pub fn normalise<S: Simd>(simd: S, row: &mut [f32], gain: &[f32], bias: &[f32]) {
    simd.run(
        #[inline(always)]
        || {
            let (mean, inverse) = moments(simd, row);
            let gain = &gain[..row.len()];
            let bias = &bias[..row.len()];
            for at in 0..row.len() {
                row[at] = ((row[at] - mean) * inverse).mul_add(gain[at], bias[at]);
            }
        },
    )
}

/// The mean, and the inverse of the standard deviation.
#[inline(always)]
fn moments<S: Simd>(simd: S, row: &[f32]) -> (f32, f32) {
    let mut sum = simd.splat(0.0);
    let mut squares = simd.splat(0.0);
    for vector in row.chunks_exact(S::LANES) {
        sum = simd.add(sum, simd.load(vector));
    }
    let mean = simd.sum(sum) / row.len() as f32;
    for vector in row.chunks_exact(S::LANES) {
        let centred = simd.sub(simd.load(vector), simd.splat(mean));
        squares = simd.mul_add(centred, centred, squares);
    }
    (mean, 1.0 / (simd.sum(squares) / row.len() as f32 + 1e-5).sqrt())
}

/// `gates` has the input gate, the forget gate, the candidate and the output gate, one after another.
pub fn lstm_cell<S: Simd>(simd: S, gates: &[f32], cell: &mut [f32], hidden: &mut [f32]) {
    simd.run(
        #[inline(always)]
        || {
            let width = cell.len();
            for at in (0..width).step_by(S::LANES) {
                let candidate = simd.tanh(simd.load(&gates[2 * width + at..]));
                let admitted = simd.gate(candidate, simd.load(&gates[at..]));
                let kept = simd.gate(simd.load(&cell[at..]), simd.load(&gates[width + at..]));
                let sum = simd.add(kept, admitted);
                simd.store(&mut cell[at..], sum);
                simd.store(&mut hidden[at..], simd.gate(simd.tanh(sum), simd.load(&gates[3 * width + at..])));
            }
        },
    )
}

#[inline(always)]
fn highest<S: Simd>(simd: S, block: &[f32; BLOCK]) -> f32 {
    let mut high = simd.load(block);
    for vector in block.chunks_exact(S::LANES) {
        high = simd.max(high, simd.load(vector));
    }
    simd.highest(high)
}

/// The indices of the logits within `margin` of the highest.
pub fn near_best<S: Simd>(simd: S, logits: &[f32], margin: f32) -> Vec<usize> {
    let (blocks, rest) = logits.as_chunks::<BLOCK>();
    let mut peaks = vec![rest.iter().copied().fold(f32::NEG_INFINITY, f32::max); blocks.len() + 1];
    simd.run(
        #[inline(always)]
        || {
            for (peak, block) in peaks.iter_mut().zip(blocks) {
                *peak = highest(simd, block);
            }
        },
    );
    let least = peaks.iter().copied().fold(f32::NEG_INFINITY, f32::max) - margin;
    let promising = (0..peaks.len()).filter(|block| peaks[*block] > least);
    promising
        .flat_map(|block| block * BLOCK..logits.len().min((block + 1) * BLOCK))
        .filter(|at| logits[*at] > least)
        .collect()
}

/// The index of the highest logit, and the log of the sum of all exponentials.
pub fn best_and_total<S: Simd>(simd: S, logits: &[f32]) -> (usize, f32) {
    simd.run(
        #[inline(always)]
        || {
            let (blocks, rest) = logits.as_chunks::<BLOCK>();
            let mut last = [f32::NEG_INFINITY; BLOCK];
            last[..rest.len()].copy_from_slice(rest);
            let mut peak = f32::NEG_INFINITY;
            let mut peak_block = 0;
            let mut sum = simd.splat(0.0);
            for (index, block) in blocks.iter().chain([&last]).enumerate() {
                let high = highest(simd, block);
                if high > peak {
                    sum = simd.mul(sum, simd.splat((peak - high).exp()));
                    peak = high;
                    peak_block = index;
                } else if high < peak - 20.0 || high == f32::NEG_INFINITY {
                    continue;
                }
                for vector in block.chunks_exact(S::LANES) {
                    let exponent =
                        simd.mul(simd.sub(simd.load(vector), simd.splat(peak)), simd.splat(LOG2_E));
                    sum = simd.add(sum, simd.exp2(exponent));
                }
            }
            let best = logits[peak_block * BLOCK..].iter().position(|logit| *logit == peak);
            (best.map_or(0, |at| peak_block * BLOCK + at), peak + simd.sum(sum).ln())
        },
    )
}
