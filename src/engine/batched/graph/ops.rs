//! The model's operations in terms of ggml's.

use super::Net;
use crate::engine::batched::forward::Ops;
use crate::ggml::{Context, Tensor, Type};

/// GPU kernels read an attention mask in tiles of this many rows.
pub const MASK_ROWS: usize = 64;

pub struct Linear {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

pub struct Norm {
    pub gain: Tensor,
    pub bias: Tensor,
}

pub struct Stock;

impl Ops for Stock {
    type Rows = Tensor;
    type Input = Tensor;
    type Linear = Linear;
    type Norm = Norm;

    fn norm(&self, norm: &Norm, x: &Tensor) -> Tensor {
        x.norm(1e-5).mul(&norm.gain).add(&norm.bias)
    }

    fn linear(&self, layer: &Linear, x: &Tensor) -> Tensor {
        let product = x.times(&layer.weight);
        layer.bias.as_ref().map_or(product.clone(), |bias| product.add(bias))
    }

    fn linear_gelu(&self, layer: &Linear, x: &Tensor) -> Tensor {
        self.linear(layer, x).gelu()
    }

    fn add_linear(&self, to: Tensor, layer: &Linear, x: &Tensor) -> Tensor {
        add_flat(&self.linear(layer, x), &to)
    }

    fn add_linear_gelu(&self, to: Tensor, layer: &Linear, x: &Tensor) -> Tensor {
        add_flat(&self.linear_gelu(layer, x), &to)
    }
}

/// ggml stops replaying CUDA graphs that add one matrix to another, but not those that add rows.
pub fn add_flat(a: &Tensor, b: &Tensor) -> Tensor {
    let flat = [a.shape().iter().product(), 1, 1, 1];
    a.reshape(flat).add(&b.reshape(flat)).reshape(a.shape())
}

/// Turns `[keys, 1 or queries, 1, windows]` into what attention takes.
pub fn mask(bias: &Tensor, queries: usize) -> Tensor {
    let [keys, _, _, windows] = bias.shape();
    bias.repeat([keys, queries.next_multiple_of(MASK_ROWS), 1, windows]).cast(Type::F16)
}

impl Net {
    pub fn context(&self) -> Context {
        let dims = self.model.dims();
        Context::new(&self.device, 128 * (dims.encoder_layers + dims.decoder_layers + 4))
    }

    /// Views `length` rows of each of some windows as `[head width, length, heads, windows]`.
    /// In `rows`, each window has `room` rows, and the heads start at `column`.
    pub fn heads(
        &self,
        rows: &Tensor,
        column: usize,
        windows: std::ops::Range<usize>,
        room: usize,
        length: usize,
    ) -> Tensor {
        let (dims, stride) = (self.model.dims(), rows.shape()[0]);
        let shape = [dims.head_width(), length, dims.heads, windows.len()];
        rows.view(shape, [stride, dims.head_width(), room * stride], windows.start * room * stride + column)
    }

    /// Takes views by `heads`, with keys and values in f16, and returns plain rows.
    pub fn attention(&self, queries: &Tensor, keys: &Tensor, values: &Tensor, mask: &Tensor) -> Tensor {
        let [head_width, length, heads, windows] = queries.shape();
        let scale = 1.0 / (head_width as f32).sqrt();
        let fused = queries.fused_attention(keys, values, mask, scale);
        // On a CPU the fused form is half as fast, unless there is a single query.
        let mixed = if self.device.supports(&fused) && (self.device.is_gpu() || length == 1) {
            fused
        } else {
            let weights = queries.contiguous().times(&keys.contiguous()).softmax(scale, Some(mask));
            weights.times(&values.swap(0).contiguous()).swap(1).contiguous()
        };
        mixed.reshape([head_width * heads, length * windows, 1, 1])
    }
}
