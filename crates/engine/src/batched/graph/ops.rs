//! The model's operations in terms of ggml's.

use std::ops::Range;

use super::Net;
use crate::batched::forward::Ops;
use crate::ggml::{Graph, Indices, Resident, Tensor, Type};

/// GPU kernels read the rows of a matrix, or a mask of several queries, in tiles of up to this many.
pub const TILE: usize = 64;
/// Up to this many rows, ggml's CUDA back end multiplies with its own kernels, and then with cuBLAS.
pub const FEW_ROWS: usize = 16;

pub struct Linear {
    /// The gain and bias of the norm before it, if they are not folded into the others.
    pub norm: Option<[Resident; 2]>,
    pub weight: Resident,
    pub bias: Option<Resident>,
    /// The bias once for each row of a step, for a layer whose result joins the decoder's residual.
    pub bias_rows: Option<Resident>,
}

#[derive(Clone, Copy)]
pub struct GgmlOps<'a, 'g> {
    pub net: &'a Net,
    pub graph: Graph<'g>,
}

/// Rows are `[width, rows]`. A step's residual is `[width, 1, rows]`, because ggml does not capture a
/// CUDA graph in which one matrix is added to another.
impl<'g> Ops for GgmlOps<'_, 'g> {
    type Rows = Tensor<'g>;
    type Input = Tensor<'g>;
    type Linear = Linear;
    type Norm = ();

    fn norm(&self, (): &(), x: &Tensor<'g>) -> Tensor<'g> {
        let [width, rows, stacked, _] = x.shape();
        x.norm(1e-5).reshape([width, rows * stacked, 1, 1])
    }

    fn linear(&self, layer: &Linear, x: &Tensor<'g>) -> Tensor<'g> {
        let product = self.product(layer, *x);
        layer.bias.as_ref().map_or(product, |bias| product.add(self.graph.resident(bias)))
    }

    fn linear_gelu(&self, layer: &Linear, x: &Tensor<'g>) -> Tensor<'g> {
        self.linear(layer, x).gelu()
    }

    fn add_linear(&self, to: Tensor<'g>, layer: &Linear, x: &Tensor<'g>) -> Tensor<'g> {
        let shape @ [_, _, stacked, _] = to.shape();
        match &layer.bias_rows {
            // GPUs fuse neighbouring sums whose terms have one layout.
            Some(bias) if stacked > 1 => {
                let bias = self.graph.resident(bias).rows(0..stacked).reshape(shape);
                self.product(layer, *x).reshape(shape).add(bias).add(to)
            }
            _ => self.linear(layer, x).add(to),
        }
    }

    fn add_linear_gelu(&self, to: Tensor<'g>, layer: &Linear, x: &Tensor<'g>) -> Tensor<'g> {
        self.linear_gelu(layer, x).add(to)
    }
}

impl<'g> GgmlOps<'_, 'g> {
    fn product(self, layer: &Linear, x: Tensor<'g>) -> Tensor<'g> {
        let resident = |resident| self.graph.resident(resident);
        let x = layer.norm.as_ref().map_or(x, |[gain, bias]| x.mul(resident(gain)).add(resident(bias)));
        let (weight, rows) = (resident(&layer.weight), x.shape()[1]);
        // Asked for sums in f32, ggml widens the whole matrix to f32 at every call of cuBLAS. Only
        // for a batch of products does it keep f16 inputs, and it then writes f32 without another pass.
        if self.net.is_cuda && weight.kind() == Type::F16 && rows > FEW_ROWS && rows.is_multiple_of(2) {
            x.times_in_halves(weight)
        } else {
            x.times(weight)
        }
    }

    /// An attention mask: for each query, the first `keys` of its row of `table`.
    pub fn mask(self, table: &Resident, keys: usize, rows: Indices<'g>) -> Tensor<'g> {
        self.graph.resident(table).columns(0..keys).get_rows(rows).to_f16()
    }

    /// Views a span of `rows` as `[head width, length, heads, windows]`. `part` counts groups of columns
    /// as wide as the model.
    pub fn heads(self, rows: Tensor<'g>, part: usize, span: Span) -> Tensor<'g> {
        let (dims, stride) = (self.net.model.dims(), rows.shape()[0]);
        let shape = [dims.head_width(), span.length, dims.heads, span.windows];
        rows.view(
            shape,
            [stride, dims.head_width(), span.room * stride],
            span.first * stride + part * dims.width,
        )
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
        let (mask, scale) =
            (mask.reshape([keys.shape()[1], length, 1, windows]), 1.0 / (head_width as f32).sqrt());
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
