//! The arithmetic, written once over `Simd` and compiled for each instruction set.
//!
//! Nothing outside this folder names an instruction set. An architecture gets kernels from a file like `x86.rs`,
//! which `arch` stands for.
//!
//! Every row is quantised by itself, so its result does not depend on the rest of the batch.

// Indexed loops of constant length are what lets the compiler keep a tile in registers.
#![allow(clippy::needless_range_loop)]

#[macro_use]
mod macros;

#[cfg_attr(target_arch = "x86_64", path = "x86.rs")]
#[cfg_attr(target_arch = "aarch64", path = "arm.rs")]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), path = "unsupported.rs")]
mod arch;
mod attention;
mod buffer;
mod convolution;
mod linear;
mod pairs;
mod patches;
mod quantise;
mod relative;
mod rowwise;
mod scores;
mod simd;
#[cfg(test)]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod tests;
mod text_attention;
mod tile;

use std::marker::PhantomData;
use std::ops::Range;

pub use arch::{InstructionSet, check_processor};
pub use attention::{HEAD, Head, padded_bias};
pub use buffer::{Buffer, Recycler};
pub use convolution::{Filter, Image, downsample, gated_convolution, stem_row};
pub use linear::{Output, Packed, packed_bytes};
pub use pairs::{Narrow, Pair, Wide};
pub use patches::{Frames, PatchFilter};
pub use quantise::{BLOCK, Block};
pub use relative::Positions;
pub use rowwise::{Norm, best_and_total, lstm_cell, near_best, normalise};
pub use simd::{Simd, WithSimd};
pub use text_attention::attend_to_text;

/// The setting `engine.kernels`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernels {
    Auto,
    Avx512,
    AvxVnni,
    Avx2,
    I8mm,
    Dotprod,
    Ggml,
}

/// The most rows in a register tile.
const TILE_ROWS: usize = 6;
/// The most vectors across a register tile, over all instruction sets.
const MAX_VECTORS: usize = 4;

/// A matrix that several threads write, each to rectangles of its own.
pub struct Cells<'a, T> {
    start: *mut T,
    rows: usize,
    width: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `get` makes its callers keep threads apart.
unsafe impl<T: Send> Sync for Cells<'_, T> {}

impl<'a, T> Cells<'a, T> {
    pub fn new(data: &'a mut [T], width: usize) -> Self {
        Self { start: data.as_mut_ptr(), rows: data.len() / width, width, borrow: PhantomData }
    }

    /// The first cell of a rectangle, which is checked to be within the matrix.
    fn corner(&self, rows: Range<usize>, columns: Range<usize>) -> *mut T {
        assert!(
            rows.start < rows.end
                && rows.end <= self.rows
                && columns.start <= columns.end
                && columns.end <= self.width
        );
        self.start.wrapping_add(rows.start * self.width + columns.start)
    }

    /// # Safety
    /// Nothing else may use these cells while the result lives.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn get(&self, row: usize, columns: Range<usize>) -> &mut [T] {
        // SAFETY: in bounds by `corner`, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.corner(row..row + 1, columns.clone()), columns.len()) }
    }
}

#[cfg(test)]
mod test_support {
    use super::*;

    impl Kernels {
        /// The settings that give this processor's fastest and slowest tuned kernels, if it has any.
        pub(crate) fn tuned() -> impl Iterator<Item = Self> {
            [Self::Auto, Self::Avx2, Self::Dotprod]
                .into_iter()
                .filter(|kernels| InstructionSet::choose(*kernels).is_some())
        }
    }
}
