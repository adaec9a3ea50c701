//! What the kernels ask of an instruction set.

use bytemuck::Pod;

use super::{MAX_VECTORS, TILE_ROWS};

/// Sums that the compiler keeps in registers, as far as they are used.
pub type Tile<S> = [[<S as Simd>::I; MAX_VECTORS]; TILE_ROWS];

/// The bytes that `Simd::dot_bytes` takes as inputs.
#[derive(Clone, Copy, PartialEq)]
pub enum Bytes {
    Unsigned,
    #[cfg_attr(target_arch = "x86_64", allow(dead_code))]
    Signed,
    /// Unsigned, with 128 for zero. A column's products are summed in two 16-bit halves that wrap around, one for the
    /// first two bytes of each step and one for the last two. `quantise.rs` says why the totals are right.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    Bounded,
}

/// A value of this type proves that the processor has the instructions.
pub trait Proof: Copy + Send + Sync + 'static {
    /// Compiles `kernel` with those instructions, and runs it.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;
}

/// The methods compile to single instructions only when inlined into `run`, so whatever calls them
/// is `#[inline(always)]`. Loads and stores use the start of a slice and check its length.
pub trait Simd: Proof {
    const NAME: &'static str;
    /// 32-bit lanes in a vector.
    const LANES: usize;
    /// Vectors across a register tile.
    const VECTORS: usize;
    /// Columns of a register tile.
    const PANEL: usize = Self::LANES * Self::VECTORS;
    /// Rows of a register tile in a matrix product.
    const ROWS: usize;
    /// Steps, of four inputs each, that `dot_bytes` takes at once.
    const RUN: usize = 1;
    /// The steps of one output's weights that lie side by side.
    const GROUP: usize = 1;
    const BYTES: Bytes = Bytes::Unsigned;

    type F: Pod;
    type I: Pod;

    fn splat(self, value: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// Like `min`, gives NaN if `b` is.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    fn load_halves(self, from: &[half::f16]) -> Self::F;
    fn to_float(self, a: Self::I) -> Self::F;
    fn round(self, a: Self::F) -> Self::I;

    fn splat_int(self, value: u32) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, a: Self::I, bits: u32) -> Self::I;
    /// Packs the lanes of four vectors into bytes, in order. Each lane must fit the kind of byte that `BYTES` names.
    fn narrow(self, vectors: [Self::I; 4]) -> Self::I;
    /// Sign-extends `LANES` pairs of bytes to pairs of 16-bit numbers.
    fn load_byte_pairs(self, from: &[u16]) -> Self::I;
    /// Adds to each lane the dot product of two pairs of signed 16-bit numbers: `word`, and that lane of `b`.
    fn dot_pairs(self, sum: Self::I, word: u32, b: Self::I) -> Self::I;
    /// Adds the products of `RUN` steps to the first `R` rows of a tile. Each of `inputs` has a word of four bytes for
    /// each step, and `weights` has one of signed bytes for each step and column.
    fn dot_bytes<const R: usize>(self, sums: &mut Tile<Self>, inputs: [&[u32]; R], weights: &[u32]);

    /// A vector of what `dot_bytes` has summed, with a 32-bit lane for each column.
    #[inline(always)]
    fn total(self, sums: &Tile<Self>, row: usize, vector: usize) -> Self::I {
        match Self::BYTES {
            Bytes::Bounded => self.dot_pairs(self.splat_int(0), 0x0001_0001, sums[row][vector]),
            Bytes::Unsigned | Bytes::Signed => sums[row][vector],
        }
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::F {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[..Self::LANES]))
    }

    #[inline(always)]
    fn store(self, to: &mut [f32], value: Self::F) {
        to[..Self::LANES].copy_from_slice(bytemuck::cast_slice(&[value]));
    }

    #[inline(always)]
    fn load_int(self, from: &[u32]) -> Self::I {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[..Self::LANES]))
    }

    /// Combines the lanes that are four apart.
    #[inline(always)]
    fn reduce_to_four(self, a: Self::F, combine: impl Fn(f32, f32) -> f32) -> [f32; 4] {
        let mut lanes = [0.0; 16];
        self.store(&mut lanes, a);
        let mut half = Self::LANES / 2;
        while half >= 4 {
            for lane in 0..half {
                lanes[lane] = combine(lanes[lane], lanes[lane + half]);
            }
            half /= 2;
        }
        [lanes[0], lanes[1], lanes[2], lanes[3]]
    }

    #[inline(always)]
    fn reduce(self, a: Self::F, combine: impl Fn(f32, f32) -> f32 + Copy) -> f32 {
        let [a, b, c, d] = self.reduce_to_four(a, combine);
        combine(combine(a, c), combine(b, d))
    }

    #[inline(always)]
    fn sum(self, a: Self::F) -> f32 {
        self.reduce(a, |a, b| a + b)
    }

    #[inline(always)]
    fn highest(self, a: Self::F) -> f32 {
        self.reduce(a, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn lowest(self, a: Self::F) -> f32 {
        self.reduce(a, |a, b| if a < b { a } else { b })
    }

    /// Two to the power `x`, for `x` up to 126, within 1 part in 100,000.
    #[inline(always)]
    fn exp2(self, x: Self::F) -> Self::F {
        let x = self.max(self.splat(-100.0), x);
        // Adding this leaves the rounded exponent, already biased, in the low bits.
        let rounder = self.splat(ROUNDER + 127.0);
        let shifted = self.add(x, rounder);
        let fraction = self.sub(x, self.sub(shifted, rounder));
        let mut power = self.splat(0.009_570_1);
        for coefficient in [0.055_917_86, 0.240_247_45, 0.693_121_8, 0.999_999_3] {
            power = self.mul_add(power, fraction, self.splat(coefficient));
        }
        self.mul(power, bytemuck::cast(self.shift_left(bytemuck::cast(shifted), 23)))
    }

    /// `x` times the logistic of `gate`.
    #[inline(always)]
    fn gate(self, x: Self::F, gate: Self::F) -> Self::F {
        let odds =
            self.exp2(self.min(self.splat(60.0), self.mul(gate, self.splat(-std::f32::consts::LOG2_E))));
        self.div(x, self.add(odds, self.splat(1.0)))
    }

    #[inline(always)]
    fn tanh(self, x: Self::F) -> Self::F {
        self.sub(self.gate(self.splat(2.0), self.add(x, x)), self.splat(1.0))
    }

    /// GELU in its tanh form, written as `x` times a logistic.
    #[inline(always)]
    fn gelu(self, x: Self::F) -> Self::F {
        let slope = self.mul_add(self.mul(x, x), self.splat(-0.102_943_24), self.splat(-2.302_208_2));
        let odds = self.exp2(self.min(self.splat(60.0), self.mul(x, slope)));
        self.div(x, self.add(odds, self.splat(1.0)))
    }
}

/// A closure that is generic over the instruction set, for `InstructionSet::dispatch`.
pub trait WithSimd {
    type Output;

    #[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(dead_code))]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output;
}

/// Adding this to a small float leaves the nearest integer in the low bits, in two's complement.
pub const ROUNDER: f32 = 12_582_912.0;
