//! Whisper's attention in terms of ggml's operations.

use std::ops::Range;

use super::net::Net;
use crate::ggml::{Indices, Resident, Tensor};

pub type GgmlOps<'a, 'g> = crate::ops::graph::GgmlOps<'g, &'a Net>;

impl<'g> GgmlOps<'_, 'g> {
    /// An attention mask: for each query, the first `keys` of its row of `table`.
    pub fn mask(self, table: &Resident, keys: usize, rows: Indices<'g>) -> Tensor<'g> {
        self.graph.resident(table).columns(0..keys).get_rows(rows).to_f16()
    }

    /// Views a span of `rows` as `[head width, length, heads, windows]`. `part` counts groups of columns
    /// as wide as the model.
    pub fn heads(self, rows: Tensor<'g>, part: usize, span: Span) -> Tensor<'g> {
        let dims = self.net.model.dims();
        let stride = rows.shape()[0];
        let shape = [dims.head_width(), span.length, dims.heads, span.windows];
        let strides = [stride, dims.head_width(), span.room * stride];
        rows.view(shape, strides, span.first * stride + part * dims.width)
    }

    /// Takes views by `heads`, with keys and values in f16, and a row of the mask for each query.
    pub fn attention(
        self,
        queries: Tensor<'g>,
        keys: Tensor<'g>,
        values: Tensor<'g>,
        mask: Tensor<'g>,
    ) -> Tensor<'g> {
        let [head_width, length, heads, windows] = queries.shape();
        let mask = mask.reshape([keys.shape()[1], length, 1, windows]);
        let scale = 1.0 / (head_width as f32).sqrt();
        let fused = queries.fused_attention(keys, values, mask, scale);
        // On a CPU the fused form is half as fast, unless there is a single query.
        let mixed = if fused.is_supported() && (self.net.device.is_gpu() || length == 1) {
            fused
        } else {
            let weights = queries.contiguous().times(keys.contiguous()).softmax(scale, Some(mask));
            weights.times(values.swap(0)).swap(1)
        };
        mixed.reshape([head_width * heads, length * windows, 1, 1])
    }
}

/// The first `length` rows of each of `windows`, which lie `room` rows apart from the row `first` on.
#[derive(Clone, Copy)]
pub struct Span {
    pub first: usize,
    pub windows: usize,
    pub room: usize,
    pub length: usize,
}

impl Span {
    /// Windows that lie end to end.
    pub fn dense(first: usize, windows: usize, length: usize) -> Self {
        Self { first, windows, room: length, length }
    }

    pub fn rows(self) -> Range<usize> {
        self.first..self.first + self.windows * self.room
    }
}
