//! Rounds blocks of inputs and of weights to the bytes that a matrix product takes.
//!
//! Without a dot-product instruction, widening the sums to 32 bits would take a fifth of the multipliers' time. So
//! `Bytes::Bounded` keeps a whole block's sums in 16 bits. By the Cauchy-Schwarz inequality, a sum is at most the norm of
//! its inputs times that of its weights, so both are scaled to `MAX_NORM`, and no input can overflow it.

use bytemuck::{Pod, Zeroable};

use super::simd::{Bytes, ROUNDER, Simd};

/// Values that share a scale. Whisper's activations have a few huge channels, and one scale to a
/// row would leave the others few levels.
pub const BLOCK: usize = 128;
/// Groups of four inputs in a block.
pub const STEPS: usize = BLOCK / 4;
/// 32-bit words for one output and one block: its weights, their scale and an offset.
pub const WORDS: usize = STEPS + 2;

/// The square of this is just under 2¹⁵.
const MAX_NORM: f32 = 181.0;
/// Rounding each of 64 values adds at most 4 to their norm.
const MAX_INPUT_NORM: f32 = MAX_NORM - 4.1;
/// Two neighbours' products are added with saturation. Weights of one sign may add up to this, since 128 × 255 < 2¹⁵.
const MAX_PAIR: f32 = 128.0;

/// Each value is `base + step * byte`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub bytes: [u32; STEPS],
    pub step: f32,
    pub base: f32,
}

impl Block {
    pub fn quantise<S: Simd>(simd: S, values: &[f32; BLOCK]) -> Self {
        simd.run(
            #[inline(always)]
            || Self::new(simd, values),
        )
    }

    #[inline(always)]
    pub(super) fn new<S: Simd>(simd: S, values: &[f32; BLOCK]) -> Self {
        let (step, base, zero) = match S::BYTES {
            Bytes::Bounded => {
                let step = bounded_step(simd, values);
                (step, 0.0, 128.0)
            }
            Bytes::Unsigned | Bytes::Signed => {
                let (low, high) = extremes(simd, values);
                ((high - low) / 255.0, low, if S::BYTES == Bytes::Signed { -128.0 } else { 0.0 })
            }
        };
        let inverse = simd.splat(1.0 / step.max(1e-30));
        let mut bytes = [0; STEPS];
        for (values, bytes) in values.chunks_exact(4 * S::LANES).zip(bytes.chunks_exact_mut(S::LANES)) {
            let mut levels = [simd.splat_int(0); 4];
            for vector in 0..4 {
                let value = simd.load(&values[vector * S::LANES..]);
                let value =
                    if S::BYTES == Bytes::Bounded { value } else { simd.sub(value, simd.splat(base)) };
                levels[vector] = simd.round(simd.mul_add(value, inverse, simd.splat(zero)));
            }
            bytes.copy_from_slice(bytemuck::cast_slice(&[simd.narrow(levels)]));
        }
        Self { bytes, step, base: base - zero * step }
    }
}

#[inline(always)]
fn extremes<S: Simd>(simd: S, values: &[f32; BLOCK]) -> (f32, f32) {
    let mut low = simd.load(values);
    let mut high = simd.load(values);
    for vector in values.chunks_exact(S::LANES) {
        low = simd.min(low, simd.load(vector));
        high = simd.max(high, simd.load(vector));
    }
    (simd.lowest(low), simd.highest(high))
}

/// The finest step that keeps each level within ±127, and each half's norm within `MAX_NORM`.
#[inline(always)]
fn bounded_step<S: Simd>(simd: S, values: &[f32; BLOCK]) -> f32 {
    let mut peaks = [simd.splat(0.0); 2];
    let mut sums = [simd.splat(0.0); 2];
    for vectors in values.chunks_exact(2 * S::LANES) {
        for side in 0..2 {
            let value = simd.load(&vectors[side * S::LANES..]);
            let square = simd.mul(value, value);
            peaks[side] = simd.max(peaks[side], square);
            sums[side] = simd.add(sums[side], square);
        }
    }
    let by_peak = simd.highest(simd.max(peaks[0], peaks[1])) * (1.0 / (127.0 * 127.0));
    let [a, b, c, d] = simd.reduce_to_four(simd.add(sums[0], sums[1]), |a, b| a + b);
    let by_norm = (a + b).max(c + d) * (1.0 / (MAX_INPUT_NORM * MAX_INPUT_NORM));
    // The last term keeps a NaN, which `max` would drop.
    by_peak.max(by_norm).sqrt() + 0.0 * (a + b + c + d)
}

/// Returns the bytes, their scale and an offset. The offset is the sum of the scaled weights, which a product multiplies by
/// the inputs' `base`. For `Bytes::Bounded` it is the two 16-bit values that the sums start from, which cancel the inputs' 128.
#[inline(always)]
pub fn quantise_weights<S: Simd>(weights: &[f32; BLOCK]) -> [u32; WORDS] {
    let peak = weights.iter().fold(0, |peak, weight| weight.abs().to_bits().max(peak));
    // Rounding usually adds about 0.2% to the norm. Where it adds more, the loop widens the scale.
    let mut scale = (f32::from_bits(peak) / 127.0).max(1.002 * overflow::<S>(weights)).max(1e-30);
    let mut levels = [0.0; BLOCK];
    loop {
        let inverse = 1.0 / scale;
        for index in 0..BLOCK {
            levels[index] = (weights[index] * inverse).round_ties_even();
        }
        if overflow::<S>(&levels) <= 1.0 {
            break;
        }
        scale *= 1.005;
    }
    if S::BYTES == Bytes::Bounded {
        // Weights of like size all round the same way to these few levels, which a scale fitted by least squares makes up for.
        let products: f32 = by_place(|at| levels[at] * weights[at]).iter().sum();
        let fitted = products / by_place(|at| levels[at] * levels[at]).iter().sum::<f32>().max(1.0);
        scale = if (fitted - scale).abs() > 0.01 * scale { fitted } else { scale };
    }
    let bytes = levels.map(|level| (level + ROUNDER).to_bits() as i8);
    let [a, b, c, d] = by_place(|at| levels[at]);
    let offset = match S::BYTES {
        Bytes::Bounded => bytemuck::cast([a + b, c + d].map(|sum| (-128 * sum as i32) as i16)),
        Bytes::Unsigned | Bytes::Signed => (scale * (a + b + c + d)).to_bits(),
    };
    let mut words = [0; WORDS];
    words[..STEPS].copy_from_slice(&bytemuck::cast::<_, [u32; STEPS]>(bytes));
    words[STEPS..].copy_from_slice(&[scale.to_bits(), offset]);
    words
}

/// The factor by which these weights, taken as levels, are too large for 16-bit sums.
#[inline(always)]
fn overflow<S: Simd>(weights: &[f32; BLOCK]) -> f32 {
    if S::BYTES != Bytes::Bounded {
        return 0.0;
    }
    let [a, b, c, d] = by_place(|at| weights[at] * weights[at]);
    let pairs = weights.as_chunks().0.iter().map(|[first, second]| (first + second).abs().to_bits());
    let heaviest_pair = f32::from_bits(pairs.fold(0, u32::max));
    ((a + b).max(c + d).sqrt() / MAX_NORM).max(heaviest_pair / MAX_PAIR).max(0.0)
}

/// The sums of a block's terms, for each of the four places in a step.
#[inline(always)]
fn by_place(term: impl Fn(usize) -> f32) -> [f32; 4] {
    let mut sums = [0.0; 16];
    for part in 0..BLOCK / 16 {
        for at in 0..16 {
            sums[at] += term(16 * part + at);
        }
    }
    [0, 1, 2, 3].map(|at| (sums[at] + sums[at + 4]) + (sums[at + 8] + sums[at + 12]))
}
