//! Relative positions, as in Transformer-XL: a score for the distance between each query and key.

use super::buffer::Buffer;
use super::pairs::{Levels, Pair, Wide};
use super::scores::add_scores;
use super::simd::Simd;

/// One head's projected positions, packed as keys are.
pub struct Positions<S, const W: usize> {
    simd: S,
    pairs: Buffer<Wide>,
    levels: Levels<W>,
    /// The row for a key at the query's own position. Later keys have later rows.
    middle: usize,
    /// Added to a query before its product with the positions.
    shift: [f32; W],
}

impl<S: Simd, const W: usize> Positions<S, W> {
    /// `rows` starts at the head's first channel. The rows are `stride` apart, and `count` is odd.
    pub fn pack(simd: S, rows: &[f32], stride: usize, count: usize, shift: &[f32]) -> Self {
        let levels = Levels::of(rows, stride, count, Wide::LEVELS);
        let mut pairs = Buffer::zeroed((count.next_multiple_of(S::PANEL) + S::PANEL) * W / 2);
        simd.run(
            #[inline(always)]
            || levels.pack_keys::<S, Wide>(rows, stride, count, &mut pairs),
        );
        Self { simd, pairs, levels, middle: count / 2, shift: std::array::from_fn(|at| shift[at]) }
    }

    /// Adds the position scores of the queries at positions `first` and after.
    pub(super) fn add_scores<const R: usize>(
        &self,
        first: usize,
        queries: [&[f32]; R],
        scores: &mut [&mut [f32]; R],
    ) {
        let keys = scores[0].len();
        assert!(keys <= self.middle + 1 && first + R <= keys);
        // The rows that the first query has for the first key, and that all of them need.
        let origin = self.middle - first;
        let start = (origin + 1 - R) / S::PANEL * S::PANEL;
        let end = (origin + keys).next_multiple_of(S::PANEL);
        let mut products = vec![0.0; R * (end - start)];
        let mut rows = products.chunks_mut(end - start);
        let mut products: [&mut [f32]; R] = std::array::from_fn(|_| rows.next().unwrap_or_default());
        self.simd.run(
            #[inline(always)]
            || {
                let mut shifted = [self.shift; R];
                for row in 0..R {
                    let query = &queries[row][..W];
                    for at in 0..W {
                        shifted[row][at] += query[at];
                    }
                }
                add_scores(
                    self.simd,
                    &self.pairs[start * W / 2..end * W / 2],
                    &self.levels,
                    shifted.each_ref().map(|query| &query[..]),
                    &mut products,
                );
                for row in 0..R {
                    let products = &products[row][origin - row - start..][..keys];
                    let scores = &mut scores[row][..keys];
                    for at in 0..keys {
                        scores[at] += products[at];
                    }
                }
            },
        );
    }
}
