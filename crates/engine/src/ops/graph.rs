//! The operations in terms of ggml's, and their parameters on the device.

use std::cmp::Reverse;
use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::ThreadPool;
use rayon::prelude::*;

use super::{Activation, Matrix, Ops, Role};
use crate::ggml::{Device, Error, Graph, Resident, Tensor, Type};

/// GPU kernels read the rows of a matrix, and the queries of attention, in tiles of up to this many.
pub const TILE: usize = 64;
/// Up to this many rows, ggml's CUDA back end multiplies with its own kernels, and then with cuBLAS.
pub const FEW_ROWS: usize = 16;

pub struct Linear {
    /// The gain and bias of the preceding norm, unless they are folded into `weight` and `bias`.
    pub norm: Option<[Resident; 2]>,
    pub follows_norm: bool,
    pub weight: Resident,
    pub bias: Option<Resident>,
    /// The bias once for each row of a step, for a layer whose result joins the decoder's residual.
    pub bias_rows: Option<Resident>,
}

/// A product whose bias is still to be added, so that the sum can also regroup its values and round them.
#[derive(Clone, Copy)]
pub struct Projected<'g> {
    product: Tensor<'g>,
    bias: Tensor<'g>,
}

impl<'g> Projected<'g> {
    pub fn rows(self) -> Tensor<'g> {
        self.product.add(self.bias)
    }

    /// Some columns, as a contiguous `[a head's columns, a window's rows, heads, windows]`.
    pub fn part(self, kind: Type, columns: Range<usize>, heads: usize, windows: usize) -> Tensor<'g> {
        let [stride, rows, ..] = self.product.shape();
        let width = columns.len() / heads;
        let length = rows / windows;
        let view = self.product.view(
            [width, length, heads, windows],
            [stride, width, length * stride],
            columns.start,
        );
        view.add_as(kind, self.bias.columns(columns).reshape([width, 1, heads, 1]))
    }
}

/// `N` refers to a family's model on its device.
#[derive(Clone, Copy)]
pub struct GgmlOps<'g, N> {
    pub net: N,
    pub graph: Graph<'g>,
}

/// Rows are `[width, rows]`. A step's residual is `[width, 1, rows]`, because ggml does not capture a
/// CUDA graph in which one matrix is added to another.
impl<'g, N> Ops for GgmlOps<'g, N> {
    type Rows = Tensor<'g>;
    type Input = Tensor<'g>;
    type Projected = Projected<'g>;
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

    fn project(&self, layer: &Linear, x: &Tensor<'g>) -> Projected<'g> {
        let bias = layer.bias.as_ref().expect("a layer after a norm has a bias");
        Projected { product: self.product(layer, *x), bias: self.graph.resident(bias) }
    }

    fn activate(&self, layer: &Linear, x: &Tensor<'g>, activation: Activation) -> Tensor<'g> {
        let rows = x.shape()[1];
        // cuBLAS needs the result in f16 for the sublayer's second product, and the activation then moves half the bytes.
        let product = if layer.follows_norm && self.multiplies_in_halves(layer, *x) {
            let outputs = self.graph.resident(&layer.weight).shape()[1];
            self.project(layer, x).part(Type::F16, 0..outputs, 1, rows).reshape([outputs, rows, 1, 1])
        } else {
            self.linear(layer, x)
        };
        match activation {
            Activation::Gelu => product.gelu(),
            Activation::Silu => product.silu(),
            Activation::Relu => product.relu(),
        }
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
        self.linear(layer, x).gelu().add(to)
    }
}

impl<'g, N> GgmlOps<'g, N> {
    fn product(&self, layer: &Linear, x: Tensor<'g>) -> Tensor<'g> {
        let resident = |resident| self.graph.resident(resident);
        let x = layer.norm.as_ref().map_or(x, |[gain, bias]| x.mul(resident(gain)).add(resident(bias)));
        let weight = resident(&layer.weight);
        if self.multiplies_in_halves(layer, x) { x.times_in_halves(weight) } else { x.times(weight) }
    }

    /// Asked for sums in f32, ggml widens the whole matrix to f32 at every call of cuBLAS. Only for a batch of products
    /// does it keep f16 inputs, and it then writes f32 without another pass. Its own kernels take only f32 rows.
    fn multiplies_in_halves(&self, layer: &Linear, x: Tensor<'g>) -> bool {
        let rows = x.shape()[1];
        let calls_cublas = self.graph.is_cuda() && (rows > FEW_ROWS || x.kind() == Type::F16);
        calls_cublas && self.graph.resident(&layer.weight).kind() == Type::F16 && rows.is_multiple_of(2)
    }

    /// The type that a product with an f16 matrix reads without converting it.
    pub fn input_kind(&self) -> Type {
        if self.graph.is_cuda() { Type::F16 } else { Type::F32 }
    }

    /// Takes `[head width, length, heads, windows]`, with keys and values in f16, and a row of the f16 mask for each query
    /// of each window. Gives a row for each of those.
    pub fn attention(
        &self,
        queries: Tensor<'g>,
        keys: Tensor<'g>,
        values: Tensor<'g>,
        mask: Tensor<'g>,
    ) -> Tensor<'g> {
        let [head_width, length, heads, windows] = queries.shape();
        let mask = mask.reshape([keys.shape()[1], length, 1, windows]);
        let scale = 1.0 / (head_width as f32).sqrt();
        // On a CPU the fused form is half as fast, unless there is a single query.
        let is_faster = self.graph.is_gpu() || length == 1;
        let fused = is_faster.then(|| queries.fused_attention(keys, values, mask, scale));
        let mixed = fused.filter(|fused| fused.is_supported()).unwrap_or_else(|| {
            let weights = queries.contiguous().times(keys.contiguous()).softmax(scale, Some(mask));
            weights.times(values.swap(0)).swap(1)
        });
        mixed.reshape([head_width * heads, length * windows, 1, 1])
    }
}

/// A matrix keeps the file's type. The norm before it is folded in, unless that would mean quantising
/// again or the matrix is also the token embedding.
pub fn upload_linear(
    device: &Device,
    pool: &ThreadPool,
    matrix: &Matrix,
    step_rows: usize,
) -> Result<Linear, Error> {
    let inputs = matrix.inputs();
    let outputs = matrix.outputs();
    let kind = matrix.parts[0].kind;
    let is_kept = kind.is_quantised() || matrix.role == Role::Embedding;
    let (kept_norm, folded_norm) = if is_kept { (matrix.norm, None) } else { (None, matrix.norm) };
    // GPUs multiply far more slowly by a matrix with an odd number of rows, as a vocabulary has.
    let is_vocabulary = matches!(matrix.role, Role::Embedding | Role::Logits);
    let rows = if is_vocabulary { outputs.next_multiple_of(TILE) } else { outputs };
    let weight = Resident::new(device, kind, inputs, rows)?;
    weight.clear(outputs..rows);
    let mut bias = matrix.bias.clone();

    if folded_norm.is_some() || matrix.role == Role::Convolution {
        let bias = bias.get_or_insert_with(|| vec![0.0; outputs]);
        let mut values = vec![0.0; outputs * inputs];
        pool.install(|| {
            values.par_chunks_mut(inputs).zip(bias).enumerate().for_each(|(output, (row, bias))| {
                matrix.read_row(output, row);
                if let Some(norm) = folded_norm {
                    *bias += row.iter().zip(&norm.bias).map(|(weight, shift)| weight * shift).sum::<f32>();
                    row.iter_mut().zip(&norm.gain).for_each(|(weight, gain)| *weight *= gain);
                }
            })
        });
        if kind == Type::F16 {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(&values);
            weight.write(0, &halves);
        } else {
            weight.write(0, &values);
        }
    } else {
        matrix.parts.iter().enumerate().for_each(|(index, part)| weight.write(index * part.rows, part.bytes));
    }

    bias.iter_mut().for_each(|bias| bias.resize(rows, 0.0));
    let vector = |values: &[f32]| Resident::from_f32(device, values.len(), values);
    let repeated = bias.as_ref().filter(|_| matrix.role == Role::DecoderResidual);
    let repeated = repeated.map(|bias| Resident::from_f32(device, outputs, &bias.repeat(step_rows)));
    Ok(Linear {
        norm: kept_norm.map(|norm| Ok([vector(&norm.gain)?, vector(&norm.bias)?])).transpose()?,
        follows_norm: matrix.norm.is_some(),
        weight,
        bias: bias.as_deref().map(vector).transpose()?,
        bias_rows: repeated.transpose()?,
    })
}

/// Groups windows of like length, rounded up to `tile`, into passes of at most `max_rows` padded rows or of one
/// window. A pass has at most `cheap_rows` rows of padding, or an eighth.
pub fn passes(lengths: &[usize], tile: usize, max_rows: usize, cheap_rows: usize) -> Vec<Vec<usize>> {
    let padded = |index: usize| lengths[index].next_multiple_of(tile);
    let mut order: Vec<usize> = (0..lengths.len()).collect();
    order.sort_by_key(|index| Reverse(lengths[*index]));
    let mut passes = Vec::<Vec<usize>>::new();
    let mut padding = 0;
    for index in order {
        if let Some(pass) = passes.last_mut() {
            let rows = (pass.len() + 1) * padded(pass[0]);
            padding += padded(pass[0]) - padded(index);
            if rows <= max_rows && padding <= cheap_rows.max(rows / 8) {
                pass.push(index);
                continue;
            }
        }
        passes.push(vec![index]);
        padding = 0;
    }
    passes
}
