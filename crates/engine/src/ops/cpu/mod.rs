//! The operations on the CPU, run eagerly by the tuned kernels.
//!
//! The kernels use rayon's threads, which only slow down when another process takes a core. ggml's threads spin at
//! every barrier, and then collapse.

pub mod kernels;

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use rayon::ThreadPool;
use rayon::prelude::*;
use whisperq_model::EngineInfo;

use super::{Activation, Matrix, Ops};
use kernels::{BLOCK, Block, Buffer, Norm, Output, Packed, Recycler, Simd};

/// Fewer rows than this are not worth waking another thread for.
pub const ROWS_PER_TASK: usize = 32;

/// What a family's tuned back end is loaded from. The family implements `WithSimd` for it.
pub struct Load<'a, M> {
    pub model: &'a Arc<M>,
    pub pool: &'a Arc<ThreadPool>,
    pub info: &'a mut EngineInfo,
}

/// The rows of windows that lie end to end.
pub fn spans(lengths: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = 0;
    let span = |length| {
        end += length;
        end - length..end
    };
    lengths.map(span).collect()
}

pub fn total(spans: &[Range<usize>]) -> usize {
    spans.last().map_or(0, |span| span.end)
}

/// An output projection's rounding error is larger than that of all other layers together, so the few
/// logits that are near the best are replaced by `exact` ones.
pub fn rescore<S: Simd>(simd: S, logits: &mut [f32], exact: impl Fn(usize) -> f32) {
    const CONTENDING: f32 = 2.5;
    const MAX_CONTENDERS: usize = 12;
    let mut contenders = kernels::near_best(simd, logits, CONTENDING);
    contenders.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
    contenders.into_iter().take(MAX_CONTENDERS).for_each(|index| logits[index] = exact(index));
}

pub struct Cpu<S> {
    pub simd: S,
    pub recycler: Recycler,
}

pub struct Table<T> {
    pub data: Buffer<T>,
    pub width: usize,
}

impl<T: Pod> Table<T> {
    pub fn rows(&self) -> usize {
        self.data.len() / self.width
    }

    pub fn row(&self, index: usize) -> &[T] {
        &self.data[index * self.width..][..self.width]
    }
}

impl<S: Simd> Cpu<S> {
    pub fn new(simd: S) -> Self {
        Self { simd, recycler: Recycler::default() }
    }

    pub fn pack(&self, matrix: &Matrix) -> Packed<S> {
        let read = |output: usize, row: &mut [f32]| matrix.read_row(output, row);
        Packed::new(self.simd, matrix.outputs(), matrix.inputs(), read, matrix.bias.as_deref())
    }

    /// The table's contents are left over from earlier use.
    pub fn table<T: Pod>(&self, rows: usize, width: usize) -> Table<T> {
        Table { data: self.recycler.take(rows * width), width }
    }
}

impl<S: Simd> Ops for Cpu<S> {
    type Rows = Table<f32>;
    type Input = Table<Block>;
    type Projected = Table<f32>;
    type Linear = Packed<S>;
    type Norm = Norm;

    fn norm(&self, norm: &Norm, x: &Table<f32>) -> Table<Block> {
        let mut out = self.table(x.rows(), x.width / BLOCK);
        let rows = out.data.par_chunks_mut(out.width).zip(x.data.par_chunks(x.width));
        rows.with_min_len(ROWS_PER_TASK).for_each(|(out, row)| norm.apply(self.simd, row, out));
        out
    }

    fn linear(&self, layer: &Packed<S>, x: &Table<Block>) -> Table<f32> {
        let mut out = self.table(x.rows(), layer.outputs());
        layer.multiply(&x.data, Output::Store(&mut out.data));
        out
    }

    fn project(&self, layer: &Packed<S>, x: &Table<Block>) -> Table<f32> {
        self.linear(layer, x)
    }

    fn activate(&self, layer: &Packed<S>, x: &Table<Block>, activation: Activation) -> Table<Block> {
        let mut out = self.table(x.rows(), layer.outputs() / BLOCK);
        layer.multiply(&x.data, Output::Quantise(&mut out.data, activation));
        out
    }

    fn add_linear(&self, mut to: Table<f32>, layer: &Packed<S>, x: &Table<Block>) -> Table<f32> {
        layer.multiply(&x.data, Output::Add(&mut to.data));
        to
    }

    fn add_linear_gelu(&self, mut to: Table<f32>, layer: &Packed<S>, x: &Table<Block>) -> Table<f32> {
        layer.multiply(&x.data, Output::AddGelu(&mut to.data));
        to
    }
}
