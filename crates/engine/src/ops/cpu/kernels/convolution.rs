//! A conformer's convolutions, in f32 with channels last. Each call covers `BLOCK` channels of one window,
//! so zeros lie beyond its ends and never another window.

use super::quantise::{BLOCK, Block};
use super::simd::Simd;

/// Vectors that are summed at once, which leaves any instruction set some registers.
const VECTORS: usize = 8;

/// A row for each tap and then one for the bias, from the first of the block's channels.
#[derive(Clone, Copy)]
pub struct Filter<'a> {
    pub rows: &'a [f32],
    pub stride: usize,
    pub taps: usize,
}

impl Filter<'_> {
    #[inline(always)]
    fn row(&self, tap: usize) -> &[f32] {
        &self.rows[tap * self.stride..][..BLOCK]
    }

    /// Sets `out` to the bias plus the products with each tap. `input` gives a tap's vector at a channel, unless
    /// `tap_input` finds that the tap lies outside.
    #[inline(always)]
    fn apply<S: Simd, T: Copy>(
        &self,
        simd: S,
        tap_input: impl Fn(usize) -> Option<T>,
        input: impl Fn(T, usize) -> S::F,
        out: &mut [f32; BLOCK],
    ) {
        for part in 0..BLOCK / (VECTORS * S::LANES) {
            let channel = |vector: usize| (part * VECTORS + vector) * S::LANES;
            let bias = self.row(self.taps);
            let mut sums = [simd.splat(0.0); VECTORS];
            for vector in 0..VECTORS {
                sums[vector] = simd.load(&bias[channel(vector)..]);
            }
            for tap in 0..self.taps {
                let Some(values) = tap_input(tap) else { continue };
                let weights = self.row(tap);
                for vector in 0..VECTORS {
                    let at = channel(vector);
                    sums[vector] = simd.mul_add(input(values, at), simd.load(&weights[at..]), sums[vector]);
                }
            }
            for vector in 0..VECTORS {
                simd.store(&mut out[channel(vector)..], sums[vector]);
            }
        }
    }
}

/// The three rows of an image that lie under one row of a convolution's output.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    /// `None` is outside the image. Each starts at the first of the block's channels.
    pub rows: [Option<&'a [f32]>; 3],
    pub columns: usize,
    /// From one column to the next.
    pub stride: usize,
}

/// One row of a 3 × 3 convolution with stride 2, from an image of one channel.
pub fn stem_row<S: Simd>(simd: S, image: Image, filter: Filter, out: &mut [[f32; BLOCK]]) {
    simd.run(
        #[inline(always)]
        || {
            for (column, out) in out.iter_mut().enumerate() {
                Filter { taps: 9, ..filter }.apply(
                    simd,
                    #[inline(always)]
                    |tap| Some(image.under(column, tap)?[0]),
                    #[inline(always)]
                    |pixel, _| simd.splat(pixel),
                    out,
                );
            }
        },
    )
}

/// ReLU, and then one row of a depthwise 3 × 3 convolution with stride 2.
pub fn downsample<'a, S: Simd>(
    simd: S,
    image: Image,
    filter: Filter,
    out: impl Iterator<Item = &'a mut Block>,
) {
    simd.run(
        #[inline(always)]
        || {
            let mut values = [0.0; BLOCK];
            for (column, out) in out.enumerate() {
                Filter { taps: 9, ..filter }.apply(
                    simd,
                    #[inline(always)]
                    |tap| Some(&image.under(column, tap)?[..BLOCK]),
                    #[inline(always)]
                    |pixel, at| simd.max(simd.load(&pixel[at..]), simd.splat(0.0)),
                    &mut values,
                );
                *out = Block::new(simd, &values);
            }
        },
    )
}

impl Image<'_> {
    /// The pixel under a tap, for a column of the output.
    #[inline(always)]
    fn under(&self, column: usize, tap: usize) -> Option<&[f32]> {
        let column = (2 * column + tap % 3).wrapping_sub(1);
        if column < self.columns { Some(&self.rows[tap / 3]?[column * self.stride..]) } else { None }
    }
}

/// A gated linear unit, a depthwise convolution along time and SiLU, over `count` frames that are `stride`
/// apart. A frame's gates lie half a stride after its values. `out` gets each frame's index and result.
pub fn gated_convolution<S: Simd>(
    simd: S,
    frames: &[f32],
    stride: usize,
    count: usize,
    filter: Filter,
    mut out: impl FnMut(usize, Block),
) {
    let mut gated = vec![[0.0; BLOCK]; filter.taps];
    simd.run(
        #[inline(always)]
        || {
            // `gated` is a ring of the latest frames, which runs half a filter ahead of the output.
            let ahead = filter.taps / 2;
            let mut oldest = 0;
            let mut sums = [0.0; BLOCK];
            for frame in 0..count + ahead {
                let newest = &mut gated[oldest];
                if frame < count {
                    let values = &frames[frame * stride..][..BLOCK];
                    let gates = &frames[frame * stride + stride / 2..][..BLOCK];
                    for at in (0..BLOCK).step_by(S::LANES) {
                        simd.store(
                            &mut newest[at..],
                            simd.gate(simd.load(&values[at..]), simd.load(&gates[at..])),
                        );
                    }
                } else {
                    *newest = [0.0; BLOCK];
                }
                oldest = if oldest + 1 == filter.taps { 0 } else { oldest + 1 };
                if frame < ahead {
                    continue;
                }
                filter.apply(
                    simd,
                    #[inline(always)]
                    |tap| {
                        Some(&gated[oldest + tap - if oldest + tap < filter.taps { 0 } else { filter.taps }])
                    },
                    #[inline(always)]
                    |values, at| simd.load(&values[at..]),
                    &mut sums,
                );
                for vector in sums.chunks_exact_mut(S::LANES) {
                    simd.store(vector, simd.gate(simd.load(vector), simd.load(vector)));
                }
                out(frame - ahead, Block::new(simd, &sums));
            }
        },
    )
}
