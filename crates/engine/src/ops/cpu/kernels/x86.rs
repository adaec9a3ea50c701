//! `Simd` for AVX2, and for AVX-512 with and without VNNI. None needs bf16.

use std::arch::x86_64::*;

use anyhow::{Result, ensure};
use half::f16;

use super::simd::{Simd, WithSimd};
use super::{Kernels, MAX_VECTORS};

/// Fails on a processor that lacks what ggml was compiled for.
pub fn check_processor() -> Result<()> {
    ensure!(is_x86_feature_detected!("avx2"), "this processor lacks AVX2, which whisperq needs on x86-64");
    Ok(())
}

#[derive(Clone, Copy)]
pub enum InstructionSet {
    Avx512Vnni(Avx512Vnni),
    Avx512(Avx512),
    Avx2(Avx2),
}

impl InstructionSet {
    /// The fastest that the processor has and the setting allows.
    pub fn choose(kernels: Kernels) -> Option<Self> {
        let allows = |kind: Kernels| kernels == Kernels::Auto || kernels == kind;
        let wide = Avx512Vnni::detect().map(Self::Avx512Vnni).or(Avx512::detect().map(Self::Avx512));
        wide.filter(|_| allows(Kernels::Avx512))
            .or(Avx2::detect().map(Self::Avx2).filter(|_| allows(Kernels::Avx2)))
    }

    pub fn dispatch<W: WithSimd>(self, work: W) -> W::Output {
        match self {
            Self::Avx512Vnni(simd) => work.with_simd(simd),
            Self::Avx512(simd) => work.with_simd(simd),
            Self::Avx2(simd) => work.with_simd(simd),
        }
    }
}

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
instruction_set!(Avx512: "avx512f", "avx512bw", "avx512vl", "avx512dq");
instruction_set!(Avx512Vnni: "avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni");

impl Simd for Avx2 {
    const NAME: &'static str = "AVX2";
    const LANES: usize = 8;
    const VECTORS: usize = 2;
    // Widening to 32 bits takes a multiplier too, so doing it for every product would halve the rate.
    const RUN: usize = 4;
    const ROWS: usize = 4;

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
    }

    #[inline(always)]
    fn dot_bytes(self, sums: &mut [__m256i; MAX_VECTORS], inputs: &[u32], weights: &[u32]) {
        let inputs = &inputs[..Self::RUN];
        let weights = &weights[..Self::RUN * Self::PANEL];
        let held = [self.load_int(weights), self.load_int(&weights[8..]), self.load_int(&weights[16..])];
        // SAFETY: `self` proves that the instructions exist, and both slices are long enough.
        [sums[0], sums[1]] = unsafe { dot_run([sums[0], sums[1]], inputs.as_ptr(), weights.as_ptr(), held) };
    }
}

/// Assembly, because the compiler reorders these sums, spills them and loses a third of the speed.
/// `held` is the first three vectors of weights, which is all that the registers have room for.
///
/// # Safety
/// `inputs` must point to 16 bytes and `weights` to 256.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn dot_run(
    mut sums: [__m256i; 2],
    inputs: *const u32,
    weights: *const u32,
    held: [__m256i; 3],
) -> [__m256i; 2] {
    // SAFETY: it reads only what the caller vouches for.
    unsafe {
        std::arch::asm!(
            "vbroadcastss {b}, [{inputs}]",
            "vpmaddubsw {left}, {b}, {w0}",
            "vpmaddubsw {right}, {b}, {w1}",
            "vbroadcastss {b}, [{inputs} + 4]",
            "vpmaddubsw {a}, {b}, {w2}",
            "vpaddw {left}, {left}, {a}",
            "vpmaddubsw {b}, {b}, [{weights} + 96]",
            "vpaddw {right}, {right}, {b}",
            "vbroadcastss {b}, [{inputs} + 8]",
            "vpmaddubsw {a}, {b}, [{weights} + 128]",
            "vpaddw {left}, {left}, {a}",
            "vpmaddubsw {b}, {b}, [{weights} + 160]",
            "vpaddw {right}, {right}, {b}",
            "vbroadcastss {b}, [{inputs} + 12]",
            "vpmaddubsw {a}, {b}, [{weights} + 192]",
            "vpaddw {left}, {left}, {a}",
            "vpmaddubsw {b}, {b}, [{weights} + 224]",
            "vpaddw {right}, {right}, {b}",
            "vpmaddwd {left}, {left}, {ones}",
            "vpaddd {sum0}, {sum0}, {left}",
            "vpmaddwd {right}, {right}, {ones}",
            "vpaddd {sum1}, {sum1}, {right}",
            inputs = in(reg) inputs,
            weights = in(reg) weights,
            w0 = in(ymm_reg) held[0],
            w1 = in(ymm_reg) held[1],
            w2 = in(ymm_reg) held[2],
            ones = in(ymm_reg) _mm256_set1_epi16(1),
            sum0 = inout(ymm_reg) sums[0],
            sum1 = inout(ymm_reg) sums[1],
            left = out(ymm_reg) _,
            right = out(ymm_reg) _,
            a = out(ymm_reg) _,
            b = out(ymm_reg) _,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    sums
}

/// What the two kinds of AVX-512 share: all but the dot products.
macro_rules! avx512 {
    () => {
        const LANES: usize = 16;
        const VECTORS: usize = 4;
        const ROWS: usize = 6;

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
        }
    };
}

impl Simd for Avx512 {
    const NAME: &'static str = "AVX-512";
    const RUN: usize = Avx2::RUN;

    avx512!();

    intrinsics! {
        fn dot_pairs(sum: __m512i, a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(sum, _mm512_madd_epi16(a, b));
    }

    #[inline(always)]
    fn dot_bytes(self, sums: &mut [__m512i; MAX_VECTORS], inputs: &[u32], weights: &[u32]) {
        let inputs = &inputs[..Self::RUN];
        let weights = &weights[..Self::RUN * Self::PANEL];
        let steps = [
            self.splat_int(inputs[0]),
            self.splat_int(inputs[1]),
            self.splat_int(inputs[2]),
            self.splat_int(inputs[3]),
        ];
        for vector in 0..Self::VECTORS {
            // SAFETY: `self` proves that the instructions exist, and the slice holds all four steps.
            sums[vector] =
                unsafe { dot_wide_run(sums[vector], steps, weights[vector * Self::LANES..].as_ptr()) };
        }
    }
}

/// `dot_run` for one vector of 512 bits, with the inputs already broadcast.
///
/// # Safety
/// `weights` must point to four vectors that lie 256 bytes apart.
#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
#[inline]
unsafe fn dot_wide_run(mut sum: __m512i, steps: [__m512i; 4], weights: *const u32) -> __m512i {
    let (mut _run, mut _product): (__m512i, __m512i);
    // SAFETY: it reads only what the caller vouches for.
    unsafe {
        std::arch::asm!(
            "vpmaddubsw {run}, {step0}, [{weights}]",
            "vpmaddubsw {product}, {step1}, [{weights} + 256]",
            "vpaddw {run}, {run}, {product}",
            "vpmaddubsw {product}, {step2}, [{weights} + 512]",
            "vpaddw {run}, {run}, {product}",
            "vpmaddubsw {product}, {step3}, [{weights} + 768]",
            "vpaddw {run}, {run}, {product}",
            "vpmaddwd {run}, {run}, {ones}",
            "vpaddd {sum}, {sum}, {run}",
            weights = in(reg) weights,
            step0 = in(zmm_reg) steps[0],
            step1 = in(zmm_reg) steps[1],
            step2 = in(zmm_reg) steps[2],
            step3 = in(zmm_reg) steps[3],
            ones = in(zmm_reg) _mm512_set1_epi16(1),
            sum = inout(zmm_reg) sum,
            run = out(zmm_reg) _run,
            product = out(zmm_reg) _product,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    sum
}

impl Simd for Avx512Vnni {
    const NAME: &'static str = "AVX-512 VNNI";
    const RUN: usize = 1;

    avx512!();

    intrinsics! {
        fn dot_pairs(sum: __m512i, a: __m512i, b: __m512i) -> __m512i = _mm512_dpwssd_epi32(sum, a, b);
    }

    #[inline(always)]
    fn dot_bytes(self, sums: &mut [__m512i; MAX_VECTORS], inputs: &[u32], weights: &[u32]) {
        for vector in 0..Self::VECTORS {
            let weights = self.load_int(&weights[vector * Self::LANES..]);
            // SAFETY: `self` proves that the instruction exists.
            sums[vector] = unsafe { _mm512_dpbusd_epi32(sums[vector], self.splat_int(inputs[0]), weights) };
        }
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
