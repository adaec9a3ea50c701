//! A Whisper decoder's attention to its own text.

use half::f16;

use super::attention::HEAD;
use super::scores::score_scale;
use super::simd::Simd;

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
            let query = &query[..HEAD];
            let out = &mut out[..HEAD];
            let mut scores = vec![f32::NEG_INFINITY; count.next_multiple_of(S::LANES)];
            let mut peak = f32::MIN;
            for token in 0..count {
                let key = &keys[token * stride..][..HEAD];
                let mut sum = simd.splat(0.0);
                for at in (0..HEAD / S::LANES).map(|vector| vector * S::LANES) {
                    sum = simd.mul_add(simd.load(&query[at..]), simd.load_halves(&key[at..]), sum);
                }
                scores[token] = simd.sum(sum) * score_scale(HEAD);
                peak = peak.max(scores[token]);
            }
            let mut total = simd.splat(0.0);
            for vector in scores.chunks_exact_mut(S::LANES) {
                let weights = simd.exp2(simd.sub(simd.load(vector), simd.splat(peak)));
                total = simd.add(total, weights);
                simd.store(vector, weights);
            }
            let mut mixed = [simd.splat(0.0); HEAD / 4];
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
