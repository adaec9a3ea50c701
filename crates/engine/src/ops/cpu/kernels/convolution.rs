//! A conformer's convolutions, in f32 with channels last. Each call covers `BLOCK` channels of one window,
//! so zeros lie beyond its ends and never another window.

use super::rowwise::{BLOCK, Block};
use super::simd::Simd;

/// The most vectors in a block.
const VECTORS: usize = BLOCK / 8;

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

    #[inline(always)]
    fn bias<S: Simd>(&self, simd: S) -> [S::F; VECTORS] {
        let mut sums = [simd.splat(0.0); VECTORS];
        let bias = self.row(self.taps);
        for vector in 0..BLOCK / S::LANES {
            sums[vector] = simd.load(&bias[vector * S::LANES..]);
        }
        sums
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
                let mut sums = filter.bias(simd);
                for tap in 0..9 {
                    let Some(pixel) = image.under(column, tap) else { continue };
                    let pixel = simd.splat(pixel[0]);
                    let weights = filter.row(tap);
                    for vector in 0..BLOCK / S::LANES {
                        sums[vector] =
                            simd.mul_add(pixel, simd.load(&weights[vector * S::LANES..]), sums[vector]);
                    }
                }
                for vector in 0..BLOCK / S::LANES {
                    simd.store(&mut out[vector * S::LANES..], sums[vector]);
                }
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
            for (column, out) in out.enumerate() {
                let mut sums = filter.bias(simd);
                for tap in 0..9 {
                    let Some(pixel) = image.under(column, tap) else { continue };
                    let pixel = &pixel[..BLOCK];
                    let weights = filter.row(tap);
                    for vector in 0..BLOCK / S::LANES {
                        let value = simd.max(simd.load(&pixel[vector * S::LANES..]), simd.splat(0.0));
                        sums[vector] =
                            simd.mul_add(value, simd.load(&weights[vector * S::LANES..]), sums[vector]);
                    }
                }
                let mut values = [0.0; BLOCK];
                for vector in 0..BLOCK / S::LANES {
                    simd.store(&mut values[vector * S::LANES..], sums[vector]);
                }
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
                let mut sums = filter.bias(simd);
                for tap in 0..filter.taps {
                    let at = oldest + tap;
                    let values = &gated[if at < filter.taps { at } else { at - filter.taps }];
                    let weights = filter.row(tap);
                    for vector in 0..BLOCK / S::LANES {
                        let at = vector * S::LANES;
                        sums[vector] =
                            simd.mul_add(simd.load(&values[at..]), simd.load(&weights[at..]), sums[vector]);
                    }
                }
                let mut values = [0.0; BLOCK];
                for vector in 0..BLOCK / S::LANES {
                    simd.store(&mut values[vector * S::LANES..], simd.gate(sums[vector], sums[vector]));
                }
                out(frame - ahead, Block::new(simd, &values));
            }
        },
    )
}
