//! `Simd` for 64-bit Arm with the dot-product instructions, and with the 8-bit matrix ones too.
//!
//! Those instructions are written as assembly, because their intrinsics are not stable in the Rust that we support.

use std::arch::aarch64::*;
use std::arch::asm;

use half::f16;

use super::Kernels;
use super::simd::{Bytes, Proof, Simd, Tile, WithSimd};

pub fn check_processor() -> anyhow::Result<()> {
    Ok(())
}

instruction_sets! {
    is_aarch64_feature_detected:
    I8mm for I8mm with "neon", "i8mm";
    Dotprod for Dotprod with "neon", "dotprod";
}

/// What both kinds share: all but the products of bytes.
macro_rules! neon {
    () => {
        const LANES: usize = 4;
        const VECTORS: usize = 4;
        const ROWS: usize = 4;
        const RUN: usize = 4;
        const BYTES: Bytes = Bytes::Signed;

        type F = float32x4_t;
        type I = int32x4_t;

        intrinsics! {
            fn splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
            fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
            fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t = vsubq_f32(a, b);
            fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
            fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t = vdivq_f32(a, b);
            fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
            fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmaxq_f32(a, b);
            fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t = vminq_f32(a, b);
            fn load_halves(from: &[f16]) -> float32x4_t = widen(vld1_u16(from[..4].as_ptr().cast()));
            fn to_float(a: int32x4_t) -> float32x4_t = vcvtq_f32_s32(a);
            fn round(a: float32x4_t) -> int32x4_t = vcvtnq_s32_f32(a);
            fn splat_int(value: u32) -> int32x4_t = vdupq_n_s32(value as i32);
            fn add_int(a: int32x4_t, b: int32x4_t) -> int32x4_t = vaddq_s32(a, b);
            fn shift_left(a: int32x4_t, bits: u32) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(bits as i32));
            fn narrow(vectors: [int32x4_t; 4]) -> int32x4_t = {
                let [a, b, c, d] = vectors;
                let first = vqmovn_high_s32(vqmovn_s32(a), b);
                let second = vqmovn_high_s32(vqmovn_s32(c), d);
                vreinterpretq_s32_s8(vqmovn_high_s16(vqmovn_s16(first), second))
            };
            fn load_byte_pairs(from: &[u16]) -> int32x4_t = vreinterpretq_s32_s16(vmovl_s8(vld1_s8(from[..4].as_ptr().cast())));
            // The compiler parts the halves of `b` once for all the rows of a tile.
            fn dot_pairs(sum: int32x4_t, word: u32, b: int32x4_t) -> int32x4_t = {
                let word = vreinterpret_s16_u32(vdup_n_u32(word));
                let sum = vmlal_lane_s16::<0>(sum, vmovn_s32(b), word);
                vmlal_lane_s16::<1>(sum, vshrn_n_s32::<16>(b), word)
            };
        }
    };
}

impl Simd for Dotprod {
    const NAME: &'static str = "NEON dot product";

    neon!();

    #[inline(always)]
    fn dot_bytes<const R: usize>(self, sums: &mut Tile<Self>, inputs: [&[u32]; R], weights: &[u32]) {
        let mut steps = [self.splat_int(0); R];
        each_row!(row < R, steps[row] = self.load_int(inputs[row]));
        self.dot_step::<0, R>(sums, steps, weights);
        self.dot_step::<1, R>(sums, steps, weights);
        self.dot_step::<2, R>(sums, steps, weights);
        self.dot_step::<3, R>(sums, steps, weights);
    }
}

impl Dotprod {
    /// Each of `inputs` has a row's four steps in its lanes.
    #[inline(always)]
    fn dot_step<const STEP: usize, const R: usize>(
        self,
        sums: &mut Tile<Self>,
        inputs: [int32x4_t; R],
        weights: &[u32],
    ) {
        for vector in 0..Self::VECTORS {
            let weights = self.load_int(&weights[STEP * Self::PANEL + vector * Self::LANES..]);
            // SAFETY: `self` proves that the instruction exists.
            each_row!(
                row < R,
                sums[row][vector] = unsafe { sdot::<STEP>(sums[row][vector], weights, inputs[row]) }
            );
        }
    }
}

/// An instruction multiplies two rows by two columns, over two steps. So until `total`, the rows `2i` and `2i + 1` of a
/// tile both belong to that pair of rows: the first has the first two columns of each vector, and the second the last two.
impl Simd for I8mm {
    const NAME: &'static str = "NEON i8mm";
    const GROUP: usize = 2;

    neon!();

    #[inline(always)]
    fn dot_bytes<const R: usize>(self, sums: &mut Tile<Self>, inputs: [&[u32]; R], weights: &[u32]) {
        let mut pairs = [[self.splat_int(0); 2]; R];
        each_row!(pair < R.div_ceil(2), {
            let first = self.load_int(inputs[2 * pair]);
            let second = self.load_int(inputs[(2 * pair + 1).min(R - 1)]);
            pairs[pair] = [zip_halves(first, second, 0), zip_halves(first, second, 1)];
        });
        for group in 0..2 {
            for columns in 0..Self::PANEL / 2 {
                let weights = self.load_int(&weights[2 * group * Self::PANEL + columns * Self::LANES..]);
                each_row!(pair < R.div_ceil(2), {
                    let sum = &mut sums[2 * pair + columns % 2][columns / 2];
                    // SAFETY: `self` proves that the instruction exists.
                    *sum = unsafe { smmla(*sum, pairs[pair][group], weights) };
                });
            }
        }
    }

    #[inline(always)]
    fn total(self, sums: &Tile<Self>, row: usize, vector: usize) -> int32x4_t {
        zip_halves(sums[row & !1][vector], sums[row | 1][vector], row % 2)
    }
}

/// The low or the high half of `a`, and then that of `b`.
#[inline(always)]
fn zip_halves(a: int32x4_t, b: int32x4_t, half: usize) -> int32x4_t {
    // SAFETY: every 64-bit Arm has NEON.
    unsafe {
        let a = vreinterpretq_s64_s32(a);
        let b = vreinterpretq_s64_s32(b);
        vreinterpretq_s32_s64(if half == 0 { vzip1q_s64(a, b) } else { vzip2q_s64(a, b) })
    }
}

#[target_feature(enable = "neon,dotprod")]
#[inline]
fn sdot<const LANE: usize>(mut sum: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only registers.
    unsafe {
        asm!(
            "sdot {sum:v}.4s, {weights:v}.16b, {inputs:v}.4b[{lane}]",
            sum = inout(vreg) sum,
            weights = in(vreg) weights,
            inputs = in(vreg) inputs,
            lane = const LANE,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[target_feature(enable = "neon,i8mm")]
#[inline]
fn smmla(mut sums: int32x4_t, rows: int32x4_t, columns: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only registers.
    unsafe {
        asm!(
            "smmla {sums:v}.4s, {rows:v}.16b, {columns:v}.16b",
            sums = inout(vreg) sums,
            rows = in(vreg) rows,
            columns = in(vreg) columns,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline(always)]
fn widen(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every 64-bit Arm has the instruction, and it touches only registers.
    unsafe {
        asm!(
            "fcvtl {floats:v}.4s, {halves:v}.4h",
            floats = lateout(vreg) floats,
            halves = in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    floats
}

#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a hint, which does not fault whatever the address.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
}

/// Prefetches into the second-level cache.
#[inline(always)]
pub fn prefetch_far<T>(address: *const T) {
    // SAFETY: as in `prefetch`.
    unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
}
