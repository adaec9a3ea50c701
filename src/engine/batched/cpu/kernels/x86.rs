//! `Simd` for AVX2 and for AVX-512 with VNNI. Neither needs bf16.

use std::arch::x86_64::*;

use half::f16;

use super::simd::Simd;

/// Defines methods whose bodies are intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            // SAFETY: `self` proves that the instructions exist, and loads slice their input first.
            unsafe { $body }
        }
    )*};
}

/// Defines a proof type, with `detect` and `enter` over the same list of features.
macro_rules! instruction_set {
    ($name:ident: $($feature:tt),*) => {
        #[derive(Clone, Copy)]
        pub struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }

            $(#[target_feature(enable = $feature)])*
            #[inline(never)]
            fn enter<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
        }
    };
}

instruction_set!(Avx2: "avx2", "fma", "f16c");
instruction_set!(Avx512: "avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni");

impl Simd for Avx2 {
    const NAME: &'static str = "AVX2";
    const LANES: usize = 8;
    const VECTORS: usize = 2;
    // Widening takes a multiplier too, so doing it for every product would halve the rate.
    const NARROW_RUN: Option<usize> = Some(4);

    type F = __m256;
    type I = __m256i;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the instructions exist.
        unsafe { Self::enter(kernel) }
    }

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
        fn dot_pairs(sum: __m256i, a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
        fn dot_bytes(sum: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i = _mm256_add_epi16(sum, _mm256_maddubs_epi16(unsigned, signed));
        fn widen(sum: __m256i) -> __m256i = _mm256_madd_epi16(sum, _mm256_set1_epi16(1));
    }
}

impl Simd for Avx512 {
    const NAME: &'static str = "AVX-512 VNNI";
    const LANES: usize = 16;
    const VECTORS: usize = 4;
    const NARROW_RUN: Option<usize> = None;

    type F = __m512;
    type I = __m512i;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the instructions exist.
        unsafe { Self::enter(kernel) }
    }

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
        fn dot_pairs(sum: __m512i, a: __m512i, b: __m512i) -> __m512i = _mm512_dpwssd_epi32(sum, a, b);
        fn dot_bytes(sum: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i = _mm512_dpbusd_epi32(sum, unsigned, signed);
    }

    #[inline(always)]
    fn widen(self, sum: __m512i) -> __m512i {
        sum
    }
}

#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a hint, which does not fault whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}
