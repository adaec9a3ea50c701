//! `Simd` for AVX2 and AVX-512, each with and without VNNI. None needs bf16.

use std::arch::asm;
use std::arch::x86_64::*;

use anyhow::{Result, ensure};
use half::f16;

use super::Kernels;
use super::simd::{Bytes, Proof, Simd, Tile, WithSimd};

/// Fails on a processor that lacks what ggml was compiled for.
pub fn check_processor() -> Result<()> {
    ensure!(is_x86_feature_detected!("avx2"), "this processor lacks AVX2, which whisperq needs on x86-64");
    Ok(())
}

instruction_sets! {
    is_x86_feature_detected:
    Avx512Vnni for Avx512 with "avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni";
    Avx512 for Avx512 with "avx512f", "avx512bw", "avx512vl", "avx512dq";
    AvxVnni for AvxVnni with "avx2", "fma", "f16c", "avxvnni";
    Avx2 for Avx2 with "avx2", "fma", "f16c";
}

/// What the two kinds with 256 bits share: all but the dot products.
macro_rules! avx2 {
    () => {
        const LANES: usize = 8;
        const VECTORS: usize = 2;
        const ROWS: usize = 6;

        type F = __m256;
        type I = __m256i;

        intrinsics! {
            fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
            fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
            fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
            fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
            fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
            fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
            fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
            fn min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
            fn load_halves(from: &[f16]) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(from[..8].as_ptr().cast()));
            fn to_float(a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
            fn round(a: __m256) -> __m256i = _mm256_cvtps_epi32(a);
            fn splat_int(value: u32) -> __m256i = _mm256_set1_epi32(value as i32);
            fn add_int(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
            fn shift_left(a: __m256i, bits: u32) -> __m256i = _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32));
            fn load_byte_pairs(from: &[u16]) -> __m256i = _mm256_cvtepi8_epi16(_mm_loadu_si128(from[..8].as_ptr().cast()));
            fn narrow(vectors: [__m256i; 4]) -> __m256i = {
                let [a, b, c, d] = vectors;
                let packed = _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
                _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
            };
        }
    };
}

/// What the two kinds of AVX-512 share: all but the dot products.
macro_rules! avx512 {
    () => {
        const LANES: usize = 16;
        const VECTORS: usize = 4;
        const ROWS: usize = 6;

        type F = __m512;
        type I = __m512i;

        intrinsics! {
            fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
            fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
            fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
            fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
            fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
            fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
            fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
            fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
            fn load_halves(from: &[f16]) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(from[..16].as_ptr().cast()));
            fn to_float(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
            fn round(a: __m512) -> __m512i = _mm512_cvtps_epi32(a);
            fn splat_int(value: u32) -> __m512i = _mm512_set1_epi32(value as i32);
            fn add_int(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
            fn shift_left(a: __m512i, bits: u32) -> __m512i = _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32));
            fn load_byte_pairs(from: &[u16]) -> __m512i = _mm512_cvtepi8_epi16(_mm256_loadu_si256(from[..16].as_ptr().cast()));
            fn narrow(vectors: [__m512i; 4]) -> __m512i = {
                let [a, b, c, d] = vectors;
                let packed = _mm512_packus_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d));
                _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), packed)
            };
        }
    };
}

/// Defines `dot_bytes` by `$add`, which adds one row's products for one step to its sums.
macro_rules! by_step {
    (|$sums:ident, $input:ident, $weights:ident| $add:expr) => {
        #[inline(always)]
        fn dot_bytes<const R: usize>(self, sums: &mut Tile<Self>, inputs: [&[u32]; R], weights: &[u32]) {
            for step in 0..Self::RUN {
                let mut $weights = [self.splat_int(0); Self::VECTORS];
                for vector in 0..Self::VECTORS {
                    $weights[vector] = self.load_int(&weights[step * Self::PANEL + vector * Self::LANES..]);
                }
                each_row!(row < R, {
                    let $sums = &mut sums[row];
                    let $input = self.splat_int(inputs[row][step]);
                    // SAFETY: `self` proves that the instructions exist.
                    unsafe { $add }
                });
            }
        }
    };
}

impl Simd for Avx2 {
    const NAME: &'static str = "AVX2";
    const RUN: usize = 4;
    const BYTES: Bytes = Bytes::Bounded;

    avx2!();
    by_step!(|sums, input, weights| [sums[0], sums[1]] = add_pairs([sums[0], sums[1]], input, weights));

    intrinsics! {
        fn dot_pairs(sum: __m256i, word: u32, b: __m256i) -> __m256i = _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_set1_epi32(word as i32), b));
    }
}

/// Assembly, because the compiler reorders these sums, spills them and loses a third of the speed.
#[target_feature(enable = "avx2")]
#[inline]
fn add_pairs(mut sums: [__m256i; 2], input: __m256i, weights: [__m256i; 2]) -> [__m256i; 2] {
    // SAFETY: it touches only registers.
    unsafe {
        asm!(
            "vpmaddubsw {product}, {input}, {left_weights}",
            "vpmaddubsw {input}, {input}, {right_weights}",
            "vpaddw {left}, {left}, {product}",
            "vpaddw {right}, {right}, {input}",
            input = inout(ymm_reg) input => _,
            left_weights = in(ymm_reg) weights[0],
            right_weights = in(ymm_reg) weights[1],
            left = inout(ymm_reg) sums[0],
            right = inout(ymm_reg) sums[1],
            product = out(ymm_reg) _,
            options(nostack, readonly, preserves_flags),
        );
    }
    sums
}

impl Simd for AvxVnni {
    const NAME: &'static str = "AVX-VNNI";
    const RUN: usize = 4;

    avx2!();
    by_step!(|sums, input, weights| for vector in 0..Self::VECTORS {
        sums[vector] = _mm256_dpbusd_avx_epi32(sums[vector], input, weights[vector]);
    });

    intrinsics! {
        fn dot_pairs(sum: __m256i, word: u32, b: __m256i) -> __m256i = _mm256_dpwssd_avx_epi32(sum, _mm256_set1_epi32(word as i32), b);
    }
}

impl Simd for Avx512 {
    const NAME: &'static str = "AVX-512";
    const BYTES: Bytes = Bytes::Bounded;

    avx512!();
    by_step!(|sums, input, weights| for vector in 0..Self::VECTORS {
        sums[vector] = add_wide_pairs(sums[vector], input, weights[vector]);
    });

    intrinsics! {
        fn dot_pairs(sum: __m512i, word: u32, b: __m512i) -> __m512i = _mm512_add_epi32(sum, _mm512_madd_epi16(_mm512_set1_epi32(word as i32), b));
    }
}

/// `add_pairs` for one vector of 512 bits.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
fn add_wide_pairs(mut sum: __m512i, input: __m512i, weights: __m512i) -> __m512i {
    let _product: __m512i;
    // SAFETY: it touches only registers.
    unsafe {
        asm!(
            "vpmaddubsw {product}, {input}, {weights}",
            "vpaddw {sum}, {sum}, {product}",
            input = in(zmm_reg) input,
            weights = in(zmm_reg) weights,
            sum = inout(zmm_reg) sum,
            product = out(zmm_reg) _product,
            options(nostack, readonly, preserves_flags),
        );
    }
    sum
}

impl Simd for Avx512Vnni {
    const NAME: &'static str = "AVX-512 VNNI";

    avx512!();
    by_step!(|sums, input, weights| for vector in 0..Self::VECTORS {
        sums[vector] = _mm512_dpbusd_epi32(sums[vector], input, weights[vector]);
    });

    intrinsics! {
        fn dot_pairs(sum: __m512i, word: u32, b: __m512i) -> __m512i = _mm512_dpwssd_epi32(sum, _mm512_set1_epi32(word as i32), b);
    }
}

#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a hint, which does not fault whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// Prefetches into the second-level cache.
#[inline(always)]
pub fn prefetch_far<T>(address: *const T) {
    // SAFETY: as in `prefetch`.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}
