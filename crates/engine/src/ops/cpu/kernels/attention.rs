//! Attention over audio, for one head. A few queries' scores are finished at a time and never leave the
//! cache.

use std::f32::consts::LOG2_E;
use std::mem::MaybeUninit;

use super::buffer::Buffer;
use super::pairs::{Levels, Pair, product};
use super::quantise::BLOCK;
use super::relative::Positions;
use super::scores::add_scores;
use super::simd::Simd;
use super::{MAX_VECTORS, TILE_ROWS};

/// Every Whisper model's heads are this wide.
pub const HEAD: usize = 64;
/// The heaviest key gets a weight just under 2¹⁵.
const WEIGHT_BITS: f32 = 14.99;
/// 128 weights under 2¹⁵ times values under 2⁹ fit 31 bits.
const PAIRS_PER_SUM: usize = 64;
const MAX_KEYS: usize = 1536;

/// One head's keys and values. The head is `W` wide, and `W` is at most `BLOCK`.
pub struct Head<S, P, const W: usize = HEAD> {
    simd: S,
    /// The keys, and then values by panel of channels, pair of keys `(k, k + LANES)` and channel.
    pairs: Buffer<P>,
    keys: Levels<W>,
    values: Levels<W>,
}

/// The bias as `Head::attend` takes it, with the keys that pad a panel masked out.
pub fn padded_bias<S: Simd>(bias: &[f32]) -> Vec<f32> {
    let mut padded: Vec<f32> = bias.iter().map(|bias| bias * LOG2_E).collect();
    padded.resize(bias.len().next_multiple_of(S::PANEL), f32::NEG_INFINITY);
    padded
}

impl<S: Simd, P: Pair, const W: usize> Head<S, P, W> {
    /// The length of the buffer that `pack` needs.
    pub fn size(count: usize) -> usize {
        count.next_multiple_of(S::PANEL) * W
    }

    /// `keys` and `values` start at the head's first channel and have `stride` values to a row.
    pub fn pack(
        simd: S,
        keys: &[f32],
        values: &[f32],
        stride: usize,
        count: usize,
        mut pairs: Buffer<P>,
    ) -> Self {
        simd.run(
            #[inline(always)]
            move || {
                let padded = count.next_multiple_of(S::PANEL);
                let (key_pairs, value_pairs) = pairs.split_at_mut(padded * W / 2);
                let key_levels = Levels::of(keys, stride, count, P::LEVELS);
                key_levels.pack_keys::<S, P>(keys, stride, count, key_pairs);
                let value_levels = Levels::<W>::of(values, stride, count, P::LEVELS);
                for pair in 0..padded / 2 {
                    let key = pair + pair / S::LANES * S::LANES;
                    let first = value_levels.quantise(values, stride, count, key);
                    let second = value_levels.quantise(values, stride, count, key + S::LANES);
                    for panel in 0..W / S::PANEL {
                        let out = &mut value_pairs[(panel * padded / 2 + pair) * S::PANEL..][..S::PANEL];
                        for at in 0..S::PANEL {
                            out[at] = P::new(first[panel * S::PANEL + at], second[panel * S::PANEL + at]);
                        }
                    }
                }
                Self { simd, pairs, keys: key_levels, values: value_levels }
            },
        )
    }

    /// One query's scores, as natural logarithms of its weights.
    pub fn scores(&self, query: &[f32], bias: &[f32]) -> Vec<f32> {
        let mut scores = bias.to_vec();
        add_scores(self.simd, &self.pairs[..bias.len() * W / 2], &self.keys, [query], &mut [&mut scores]);
        scores.iter_mut().for_each(|score| *score /= LOG2_E);
        scores
    }

    /// Attends with `count` queries, `stride` apart. Their results go `BLOCK` apart in `out`.
    pub fn attend(&self, queries: &[f32], stride: usize, count: usize, bias: &[f32], out: &mut [f32]) {
        self.attend_from(None, queries, stride, count, bias, out);
    }

    /// As `attend`. With `positions`, query `i` is at the position of key `i`, and their distance counts too.
    pub fn attend_from(
        &self,
        positions: Option<&Positions<S, W>>,
        queries: &[f32],
        stride: usize,
        count: usize,
        bias: &[f32],
        out: &mut [f32],
    ) {
        for first in (0..count).step_by(TILE_ROWS) {
            let queries = &queries[first * stride..];
            let out = &mut out[first * BLOCK..];
            let positions = positions.map(|positions| (positions, first));
            with_rows!(count - first, attend_rows::<S, P, W>(self, positions, queries, stride, bias, out));
        }
    }
}

#[repr(align(64))]
struct Aligned<T>(T);

fn attend_rows<S: Simd, P: Pair, const W: usize, const R: usize>(
    head: &Head<S, P, W>,
    positions: Option<(&Positions<S, W>, usize)>,
    queries: &[f32],
    stride: usize,
    bias: &[f32],
    out: &mut [f32],
) {
    let simd = head.simd;
    let keys = bias.len();
    assert!(keys <= MAX_KEYS && head.pairs.len() == keys * W && keys.is_multiple_of(S::PANEL));
    let (key_pairs, value_pairs) = head.pairs.split_at(keys * W / 2);
    // Filling the whole array would cost as much as a short window's scores.
    let mut memory = Aligned([[MaybeUninit::<f32>::uninit(); MAX_KEYS]; R]);
    let mut scores = memory.0.each_mut().map(|row| {
        let row = &mut row[..keys];
        row.iter_mut().zip(bias).for_each(|(score, bias)| *score = MaybeUninit::new(*bias));
        // SAFETY: this part has just been filled.
        unsafe { &mut *(std::ptr::from_mut(row) as *mut [f32]) }
    });
    let queries = std::array::from_fn(|row| &queries[row * stride..]);
    if let Some((positions, first)) = positions {
        positions.add_scores(first, queries, &mut scores);
    }
    add_scores(simd, key_pairs, &head.keys, queries, &mut scores);
    let totals = scores.each_mut().map(|scores| softmax_weights(simd, scores));
    let weights = scores.map(|scores| &bytemuck::cast_slice::<f32, u32>(scores)[..keys / 2]);
    simd.run(
        #[inline(always)]
        || {
            for (panel, pairs) in value_pairs.chunks_exact(keys / 2 * S::PANEL).enumerate() {
                let mut mixed = [[simd.splat(0.0); MAX_VECTORS]; R];
                for (part, pairs) in pairs.chunks(PAIRS_PER_SUM * S::PANEL).enumerate() {
                    let mut rows = weights;
                    for row in 0..R {
                        rows[row] = &weights[row][part * PAIRS_PER_SUM..];
                    }
                    let sums = product::<S, P, R>(simd, rows, pairs);
                    for row in 0..R {
                        for vector in 0..S::VECTORS {
                            mixed[row][vector] =
                                simd.add(mixed[row][vector], simd.to_float(sums[row][vector]));
                        }
                    }
                }
                for row in 0..R {
                    for vector in 0..S::VECTORS {
                        let at = panel * S::PANEL + vector * S::LANES;
                        let scale =
                            simd.mul(simd.load(&head.values.step[at..]), simd.splat(1.0 / totals[row]));
                        simd.store(
                            &mut out[row * BLOCK + at..],
                            simd.mul_add(mixed[row][vector], scale, simd.load(&head.values.middle[at..])),
                        );
                    }
                }
            }
        },
    );
}

/// Overwrites the first half of `scores` with pairs of softmax weights, and returns their sum.
fn softmax_weights<S: Simd>(simd: S, scores: &mut [f32]) -> f32 {
    simd.run(
        #[inline(always)]
        || {
            let mut peaks = [simd.splat(f32::MIN); 2];
            for vectors in scores.chunks_exact(2 * S::LANES) {
                peaks = [
                    simd.max(peaks[0], simd.load(vectors)),
                    simd.max(peaks[1], simd.load(&vectors[S::LANES..])),
                ];
            }
            let peak = simd.splat(simd.highest(simd.max(peaks[0], peaks[1])));
            let mut total = simd.splat(0.0);
            for at in 0..scores.len() / (2 * S::LANES) {
                let vectors = &scores[2 * at * S::LANES..][..2 * S::LANES];
                let first = simd.exp2(simd.add(simd.sub(simd.load(vectors), peak), simd.splat(WEIGHT_BITS)));
                let second = simd
                    .exp2(simd.add(simd.sub(simd.load(&vectors[S::LANES..]), peak), simd.splat(WEIGHT_BITS)));
                total = simd.add(total, simd.add(first, second));
                let pairs = simd.add_int(simd.round(first), simd.shift_left(simd.round(second), 16));
                simd.store(&mut scores[at * S::LANES..], bytemuck::cast(pairs));
            }
            simd.sum(total)
        },
    )
}
