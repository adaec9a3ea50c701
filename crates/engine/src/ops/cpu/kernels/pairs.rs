//! Keys and values as pairs of 16-bit integers, on which products run at twice the rate of f32.

use bytemuck::Pod;

use super::MAX_VECTORS;
use super::arch::prefetch;
use super::simd::{ROUNDER, Simd};

/// Two quantised values in one word.
pub trait Pair: Pod + Send + Sync {
    const LEVELS: f32;
    /// Whether the pairs are read from main memory, and so are worth prefetching.
    const COLD: bool;

    /// Packs the low bits of both values.
    fn new(first: u32, second: u32) -> Self;
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::I;
}

/// 16-bit values for the encoder, which is bound by arithmetic.
pub type Wide = u32;
/// 8-bit values for the decoder, which is bound by memory.
pub type Narrow = u16;

impl Pair for Wide {
    const LEVELS: f32 = 511.0;
    const COLD: bool = false;

    #[inline(always)]
    fn new(first: u32, second: u32) -> Self {
        first & 0xffff | second << 16
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::I {
        simd.load_int(from)
    }
}

impl Pair for Narrow {
    const LEVELS: f32 = 127.0;
    const COLD: bool = true;

    #[inline(always)]
    fn new(first: u32, second: u32) -> Self {
        (first & 0xff | second << 8) as u16
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::I {
        simd.load_byte_pairs(from)
    }
}

/// Each channel has its own range. A key's `middle` shifts all scores alike and is not needed again.
pub struct Levels<const W: usize> {
    pub middle: [f32; W],
    pub step: [f32; W],
    inverse: [f32; W],
}

impl<const W: usize> Levels<W> {
    #[inline(always)]
    pub fn of(rows: &[f32], stride: usize, count: usize, levels: f32) -> Self {
        let mut low = [f32::MAX; W];
        let mut high = [f32::MIN; W];
        for index in 0..count {
            let row = &rows[index * stride..][..W];
            for at in 0..W {
                low[at] = if low[at] < row[at] { low[at] } else { row[at] };
                high[at] = if high[at] > row[at] { high[at] } else { row[at] };
            }
        }
        let mut found = Self { middle: [0.0; W], step: [0.0; W], inverse: [0.0; W] };
        for at in 0..W {
            found.middle[at] = (high[at] + low[at]) / 2.0;
            // The floor keeps the rounding of `middle` from pushing a level out of range.
            found.step[at] =
                (high[at] - low[at]).max(found.middle[at].abs() * 1e-3).max(1e-20) / (2.0 * levels);
            found.inverse[at] = 1.0 / found.step[at];
        }
        found
    }

    /// Rows past `count` are padding.
    #[inline(always)]
    pub fn quantise(&self, rows: &[f32], stride: usize, count: usize, index: usize) -> [u32; W] {
        let mut levels = [0; W];
        if index < count {
            let row = &rows[index * stride..][..W];
            for at in 0..W {
                levels[at] = (row[at] - self.middle[at]).mul_add(self.inverse[at], ROUNDER).to_bits();
            }
        }
        levels
    }

    /// Writes keys by panel of keys, pair of channels `(c, c + W / 2)` and key.
    #[inline(always)]
    pub fn pack_keys<S: Simd, P: Pair>(&self, keys: &[f32], stride: usize, count: usize, pairs: &mut [P]) {
        for (panel, out) in pairs.chunks_exact_mut(S::PANEL * W / 2).enumerate() {
            for key in 0..S::PANEL {
                let levels = self.quantise(keys, stride, count, panel * S::PANEL + key);
                for pair in 0..W / 2 {
                    out[pair * S::PANEL + key] = P::new(levels[pair], levels[pair + W / 2]);
                }
            }
        }
    }
}

/// The product of `R` rows of pairs and one panel, which is as deep as `pairs` is long.
#[inline(always)]
pub fn product<S: Simd, P: Pair, const R: usize>(
    simd: S,
    mut rows: [&[u32]; R],
    pairs: &[P],
) -> [[S::I; MAX_VECTORS]; R] {
    let depth = pairs.len() / S::PANEL;
    for row in 0..R {
        rows[row] = &rows[row][..depth];
    }
    let mut sums = [[simd.splat_int(0); MAX_VECTORS]; R];
    for (step, pairs) in (0..depth).zip(pairs.chunks_exact(S::PANEL)) {
        if P::COLD {
            for line in 0..S::PANEL.div_ceil(32) {
                prefetch(pairs.as_ptr().wrapping_add(1024 + line * 32));
            }
        }
        for row in 0..R {
            let word = rows[row][step];
            for vector in 0..S::VECTORS {
                sums[row][vector] =
                    simd.dot_pairs(sums[row][vector], word, P::load(simd, &pairs[vector * S::LANES..]));
            }
        }
    }
    sums
}
