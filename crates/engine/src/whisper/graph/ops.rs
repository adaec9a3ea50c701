//! The masks and views that Whisper's attention takes.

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
