//! The operations that every model's forward pass is written over: norms and matrix products.
//!
//! `cpu` runs them eagerly on the tuned kernels, and `graph` describes them to ggml.

mod convolution;
pub mod cpu;
pub mod graph;
mod matrix;
pub mod tensor;

pub use convolution::{Convolution, Taps};
pub use matrix::{Affine, Matrix, Role};
pub use tensor::{Tensor, TensorFile};

/// Splits `items` into consecutive passes whose sizes add up to at most `limit`, or that have one item.
pub fn split_by_size<T>(
    mut items: &[T],
    limit: usize,
    size: impl Fn(&T) -> usize,
) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut total = 0;
        let fitting = items.iter().take_while(|item| {
            total += size(item);
            total <= limit
        });
        items.split_off(..fitting.count().max(1))
    })
}

pub trait Ops {
    type Rows;
    /// Rows in the form that a matrix product reads.
    type Input;
    /// A sublayer's first product, as its attention or convolution takes it.
    type Projected;
    type Linear;
    type Norm;

    fn norm(&self, norm: &Self::Norm, x: &Self::Rows) -> Self::Input;
    fn linear(&self, layer: &Self::Linear, x: &Self::Input) -> Self::Rows;
    fn project(&self, layer: &Self::Linear, x: &Self::Input) -> Self::Projected;
    /// A product and its activation.
    fn activate(&self, layer: &Self::Linear, x: &Self::Input, activation: Activation) -> Self::Input;
    fn add_linear(&self, to: Self::Rows, layer: &Self::Linear, x: &Self::Input) -> Self::Rows;
    fn add_linear_gelu(&self, to: Self::Rows, layer: &Self::Linear, x: &Self::Input) -> Self::Rows;
}

#[derive(Clone, Copy)]
pub enum Activation {
    Gelu,
    Silu,
    Relu,
}

/// A norm and two products, whose result is added to the residual.
pub struct Sublayer<L, N> {
    pub norm: N,
    pub into: L,
    pub out: L,
}

impl<L, N> Sublayer<L, N> {
    /// `mix` comes between the products: an attention or a convolution.
    pub fn around<O: Ops<Linear = L, Norm = N>>(
        &self,
        ops: &O,
        x: O::Rows,
        mix: impl FnOnce(O::Projected) -> O::Input,
    ) -> O::Rows {
        let mixed = mix(ops.project(&self.into, &ops.norm(&self.norm, &x)));
        ops.add_linear(x, &self.out, &mixed)
    }

    pub fn feed_forward<O: Ops<Linear = L, Norm = N>>(
        &self,
        ops: &O,
        x: O::Rows,
        activation: Activation,
    ) -> O::Rows {
        let hidden = ops.activate(&self.into, &ops.norm(&self.norm, &x), activation);
        ops.add_linear(x, &self.out, &hidden)
    }
}
