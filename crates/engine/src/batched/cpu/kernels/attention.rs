//! Attention for one head. Over audio both products run on pairs of 16-bit integers, which is
//! twice the rate of f32; a few queries' scores are finished at a time and never leave the cache.

use std::f32::consts::LOG2_E;
use std::mem::MaybeUninit;

use bytemuck::Pod;
use half::f16;

use super::rowwise::BLOCK;
use super::simd::{ROUNDER, Simd};
use super::x86::prefetch;
use super::{MAX_VECTORS, TILE_ROWS, with_rows};
use crate::batched::cpu::buffer::Buffer;

/// Every Whisper model's heads are this wide.
pub const HEAD: usize = 64;
const PAIRS: usize = HEAD / 2;
/// Scores are kept in powers of two.
const SCORE_SCALE: f32 = LOG2_E / 8.0;
const QUERY_LEVELS: f32 = 32_767.0;
/// The heaviest key gets a weight just under 2¹⁵.
const WEIGHT_BITS: f32 = 14.99;
/// 128 weights under 2¹⁵ times values under 2⁹ fit 31 bits.
const PAIRS_PER_SUM: usize = 64;
const MOST_KEYS: usize = 1536;

/// Two quantised values in one word.
pub trait Pair: Pod + Send + Sync {
    const LEVELS: f32;
    /// Whether it is read from main memory.
    const COLD: bool;

    /// Takes the low bits of each.
    fn new(first: u32, second: u32) -> Self;
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::I;
}

/// For the encoder, which is bound by arithmetic.
pub type Wide = u32;
/// For the decoder, which is bound by reading them.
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

/// One head's keys and values.
pub struct Head<S, P> {
    simd: S,
    /// Keys by panel of keys, pair of channels `(c, c + 32)` and key. Then values by panel of
    /// channels, pair of keys `(k, k + LANES)` and channel.
    pairs: Buffer<P>,
    keys: Levels,
    values: Levels,
}

/// Each channel has its own range. A key's `middle` shifts all scores alike and is not needed again.
struct Levels {
    middle: [f32; HEAD],
    step: [f32; HEAD],
    inverse: [f32; HEAD],
}

impl Levels {
    #[inline(always)]
    fn of(rows: &[f32], stride: usize, count: usize, levels: f32) -> Self {
        let (mut low, mut high) = ([f32::MAX; HEAD], [f32::MIN; HEAD]);
        for index in 0..count {
            let row = &rows[index * stride..][..HEAD];
            for at in 0..HEAD {
                low[at] = if low[at] < row[at] { low[at] } else { row[at] };
                high[at] = if high[at] > row[at] { high[at] } else { row[at] };
            }
        }
        let mut found = Self { middle: [0.0; HEAD], step: [0.0; HEAD], inverse: [0.0; HEAD] };
        for at in 0..HEAD {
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
    fn quantise(&self, rows: &[f32], stride: usize, count: usize, index: usize) -> [u32; HEAD] {
        let mut levels = [0; HEAD];
        if index < count {
            let row = &rows[index * stride..][..HEAD];
            for at in 0..HEAD {
                levels[at] = (row[at] - self.middle[at]).mul_add(self.inverse[at], ROUNDER).to_bits();
            }
        }
        levels
    }
}

/// The bias as `Head::attend` takes it, with the keys that pad a panel masked out.
pub fn padded_bias<S: Simd>(bias: &[f32]) -> Vec<f32> {
    let mut padded: Vec<f32> = bias.iter().map(|bias| bias * LOG2_E).collect();
    padded.resize(bias.len().next_multiple_of(S::PANEL), f32::NEG_INFINITY);
    padded
}

impl<S: Simd, P: Pair> Head<S, P> {
    /// The length of the buffer that `pack` needs.
    pub fn size(count: usize) -> usize {
        count.next_multiple_of(S::PANEL) * HEAD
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
                let (key_pairs, value_pairs) = pairs.split_at_mut(padded * PAIRS);
                let key_levels = Levels::of(keys, stride, count, P::LEVELS);
                for (panel, out) in key_pairs.chunks_exact_mut(S::PANEL * PAIRS).enumerate() {
                    for key in 0..S::PANEL {
                        let levels = key_levels.quantise(keys, stride, count, panel * S::PANEL + key);
                        for pair in 0..PAIRS {
                            out[pair * S::PANEL + key] = P::new(levels[pair], levels[pair + PAIRS]);
                        }
                    }
                }
                let value_levels = Levels::of(values, stride, count, P::LEVELS);
                for pair in 0..padded / 2 {
                    let key = pair + pair / S::LANES * S::LANES;
                    let first = value_levels.quantise(values, stride, count, key);
                    let second = value_levels.quantise(values, stride, count, key + S::LANES);
                    for panel in 0..HEAD / S::PANEL {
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
        let mut scores = vec![0.0; bias.len()];
        score_rows(self, query, 0, bias, &mut [&mut scores]);
        scores.iter_mut().for_each(|score| *score /= LOG2_E);
        scores
    }

    /// Attends with `count` queries, `stride` apart. Their results go `BLOCK` apart in `out`.
    pub fn attend(&self, queries: &[f32], stride: usize, count: usize, bias: &[f32], out: &mut [f32]) {
        for first in (0..count).step_by(TILE_ROWS) {
            with_rows!(
                count - first,
                attend_rows::<S, P>(
                    self,
                    &queries[first * stride..],
                    stride,
                    bias,
                    &mut out[first * BLOCK..]
                )
            );
        }
    }
}

#[repr(align(64))]
struct Aligned<T>(T);

fn attend_rows<S: Simd, P: Pair, const R: usize>(
    head: &Head<S, P>,
    queries: &[f32],
    stride: usize,
    bias: &[f32],
    out: &mut [f32],
) {
    let simd = head.simd;
    let keys = bias.len();
    assert!(keys <= MOST_KEYS && head.pairs.len() == keys * HEAD && keys.is_multiple_of(S::PANEL));
    let value_pairs = &head.pairs[keys * PAIRS..];
    // Clearing all of it would cost as much as a short window's scores.
    let mut memory = Aligned([[MaybeUninit::<f32>::uninit(); MOST_KEYS]; R]);
    let mut scores = memory.0.each_mut().map(|row| {
        let row = &mut row[..keys];
        row.fill(MaybeUninit::new(0.0));
        // SAFETY: this part has just been filled.
        unsafe { &mut *(std::ptr::from_mut(row) as *mut [f32]) }
    });
    score_rows(head, queries, stride, bias, &mut scores);
    let totals = scores.each_mut().map(|scores| weigh(simd, scores));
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

#[inline(always)]
fn score_rows<S: Simd, P: Pair, const R: usize>(
    head: &Head<S, P>,
    queries: &[f32],
    stride: usize,
    bias: &[f32],
    scores: &mut [&mut [f32]; R],
) {
    let (simd, key_pairs) = (head.simd, &head.pairs[..bias.len() * PAIRS]);
    simd.run(
        #[inline(always)]
        || {
            let mut words = [[0; PAIRS]; R];
            let mut scales = [0.0; R];
            for row in 0..R {
                scales[row] =
                    quantise_query(simd, &queries[row * stride..][..HEAD], &head.keys.step, &mut words[row]);
            }
            let mut rows = [&words[0][..]; R];
            for row in 0..R {
                rows[row] = &words[row];
            }
            for (panel, pairs) in key_pairs.chunks_exact(S::PANEL * PAIRS).enumerate() {
                let sums = product::<S, P, R>(simd, rows, pairs);
                for row in 0..R {
                    for vector in 0..S::VECTORS {
                        let at = panel * S::PANEL + vector * S::LANES;
                        let score = simd.mul_add(
                            simd.to_float(sums[row][vector]),
                            simd.splat(scales[row]),
                            simd.load(&bias[at..]),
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
fn quantise_query<S: Simd>(simd: S, query: &[f32], key_steps: &[f32; HEAD], words: &mut [u32; PAIRS]) -> f32 {
    let mut scaled = [0.0; HEAD];
    for at in 0..HEAD {
        scaled[at] = query[at] * key_steps[at];
    }
    let mut peak = simd.splat(1e-30);
    for vector in scaled.chunks_exact(S::LANES) {
        peak = simd.max(simd.max(peak, simd.load(vector)), simd.sub(simd.splat(0.0), simd.load(vector)));
    }
    let step = simd.highest(peak) / QUERY_LEVELS;
    let inverse = 1.0 / step;
    for at in 0..PAIRS {
        words[at] = Wide::new(
            scaled[at].mul_add(inverse, ROUNDER).to_bits(),
            scaled[at + PAIRS].mul_add(inverse, ROUNDER).to_bits(),
        );
    }
    step * SCORE_SCALE
}

/// Overwrites the first half of `scores` with pairs of softmax weights, and returns their sum.
fn weigh<S: Simd>(simd: S, scores: &mut [f32]) -> f32 {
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

/// The product of `R` rows of pairs and one panel, which is as deep as `pairs` is long.
#[inline(always)]
fn product<S: Simd, P: Pair, const R: usize>(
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
            let word = simd.splat_int(rows[row][step]);
            for vector in 0..S::VECTORS {
                sums[row][vector] =
                    simd.dot_pairs(sums[row][vector], word, P::load(simd, &pairs[vector * S::LANES..]));
            }
        }
    }
    sums
}

/// One query over a row's `count` tokens, which are too few and change too often to pack.
pub fn attend_to_text<S: Simd>(
    simd: S,
    query: &[f32],
    keys: &[f16],
    values: &[f16],
    stride: usize,
    count: usize,
    out: &mut [f32],
) {
    simd.run(
        #[inline(always)]
        || {
            let (query, out) = (&query[..HEAD], &mut out[..HEAD]);
            let mut scores = vec![f32::NEG_INFINITY; count.next_multiple_of(S::LANES)];
            let mut peak = f32::MIN;
            for token in 0..count {
                let key = &keys[token * stride..][..HEAD];
                let mut sum = simd.splat(0.0);
                for at in (0..HEAD / S::LANES).map(|vector| vector * S::LANES) {
                    sum = simd.mul_add(simd.load(&query[at..]), simd.load_halves(&key[at..]), sum);
                }
                scores[token] = simd.sum(sum) * SCORE_SCALE;
                peak = peak.max(scores[token]);
            }
            let mut total = simd.splat(0.0);
            for vector in scores.chunks_exact_mut(S::LANES) {
                let weights = simd.exp2(simd.sub(simd.load(vector), simd.splat(peak)));
                total = simd.add(total, weights);
                simd.store(vector, weights);
            }
            let mut mixed = [simd.splat(0.0); HEAD / 8];
            for token in 0..count {
                let value = &values[token * stride..][..HEAD];
                for vector in 0..HEAD / S::LANES {
                    mixed[vector] = simd.mul_add(
                        simd.splat(scores[token]),
                        simd.load_halves(&value[vector * S::LANES..]),
                        mixed[vector],
                    );
                }
            }
            let inverse = simd.splat(1.0 / simd.sum(total));
            for vector in 0..HEAD / S::LANES {
                simd.store(&mut out[vector * S::LANES..], simd.mul(mixed[vector], inverse));
            }
        },
    )
}
