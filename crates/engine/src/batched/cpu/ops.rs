//! The operations that treat every row alike: norms and matrix products.

use bytemuck::Pod;
use rayon::prelude::*;

use super::buffer::{Buffer, Recycler};
use super::kernels::{BLOCK, Block, Norm, Output, Packed, Simd};
use crate::batched::forward::Ops;

/// Fewer rows than this are not worth waking another thread for.
pub const ROWS_PER_TASK: usize = 32;

pub struct Cpu<S> {
    pub simd: S,
    pub spare: Recycler,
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
        Self { simd, spare: Recycler::default() }
    }

    /// Its contents are left over from earlier use.
    pub fn table<T: Pod>(&self, rows: usize, width: usize) -> Table<T> {
        Table { data: self.spare.take(rows * width), width }
    }
}

impl<S: Simd> Ops for Cpu<S> {
    type Rows = Table<f32>;
    type Input = Table<Block>;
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

    fn linear_gelu(&self, layer: &Packed<S>, x: &Table<Block>) -> Table<Block> {
        let mut out = self.table(x.rows(), layer.outputs() / BLOCK);
        layer.multiply(&x.data, Output::QuantiseGelu(&mut out.data));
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
