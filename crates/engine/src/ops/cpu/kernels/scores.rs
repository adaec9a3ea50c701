//! The products of queries with packed keys, which attention and relative positions share.

use std::f32::consts::LOG2_E;

use super::pairs::{Levels, Pair, Wide, product};
use super::quantise::BLOCK;
use super::simd::{ROUNDER, Simd};

/// With keys under 2⁹, a sum over 128 channels just fits 31 bits.
const QUERY_LEVELS: f32 = 32_767.0;

/// Scores are kept in powers of two.
#[inline(always)]
pub fn score_scale(width: usize) -> f32 {
    LOG2_E / (width as f32).sqrt()
}

/// Adds to each row of `scores` its query's products with the keys.
#[inline(always)]
pub fn add_scores<S: Simd, P: Pair, const W: usize, const R: usize>(
    simd: S,
    key_pairs: &[P],
    levels: &Levels<W>,
    queries: [&[f32]; R],
    scores: &mut [&mut [f32]; R],
) {
    simd.run(
        #[inline(always)]
        || {
            let mut words = [[0; BLOCK / 2]; R];
            let mut scales = [0.0; R];
            for row in 0..R {
                scales[row] = quantise_query(simd, &queries[row][..W], &levels.step, &mut words[row]);
            }
            let mut rows = [&words[0][..]; R];
            for row in 0..R {
                rows[row] = &words[row];
            }
            for (panel, pairs) in key_pairs.chunks_exact(S::PANEL * W / 2).enumerate() {
                let sums = product::<S, P, R>(simd, rows, pairs);
                for row in 0..R {
                    for vector in 0..S::VECTORS {
                        let at = panel * S::PANEL + vector * S::LANES;
                        let score = simd.mul_add(
                            simd.to_float(sums[row][vector]),
                            simd.splat(scales[row]),
                            simd.load(&scores[row][at..]),
                        );
                        simd.store(&mut scores[row][at..], score);
                    }
                }
            }
        },
    );
}

/// Takes the keys' steps into the query, and returns the factor from sums to scores.
#[inline(always)]
fn quantise_query<S: Simd, const W: usize>(
    simd: S,
    query: &[f32],
    key_steps: &[f32; W],
    words: &mut [u32; BLOCK / 2],
) -> f32 {
    let mut scaled = [0.0; W];
    for at in 0..W {
        scaled[at] = query[at] * key_steps[at];
    }
    let mut peak = simd.splat(1e-30);
    for vector in scaled.chunks_exact(S::LANES) {
        peak = simd.max(simd.max(peak, simd.load(vector)), simd.sub(simd.splat(0.0), simd.load(vector)));
    }
    let step = simd.highest(peak) / QUERY_LEVELS;
    let inverse = 1.0 / step;
    for at in 0..W / 2 {
        words[at] = Wide::new(
            scaled[at].mul_add(inverse, ROUNDER).to_bits(),
            scaled[at + W / 2].mul_add(inverse, ROUNDER).to_bits(),
        );
    }
    step * score_scale(W)
}
