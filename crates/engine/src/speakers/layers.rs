//! The operations that the speaker models are written over.

use anyhow::Result;
use whisperq_model::Fault;

use crate::ops::{Affine, Convolution};

pub const LEAKY_SLOPE: f32 = 0.01;
pub const INSTANCE_NORM_EPSILON: f32 = 1e-5;

/// How a back end holds parameters.
pub trait Storage {
    type Filter;
    type Affine;

    fn filter(&self, layer: Convolution) -> Result<Self::Filter>;
    fn affine(&self, affine: Affine) -> Result<Self::Affine>;
}

#[derive(Clone, Copy)]
pub enum Function {
    Relu,
    LeakyRelu,
    Abs,
    Sigmoid,
}

/// `Frames` are values by time, bin and channel. They may be those of several inputs of one length, which never mix.
pub trait Layers<S: Storage> {
    type Frames;

    fn convolve(&self, filter: &S::Filter, x: &Self::Frames) -> Self::Frames;
    fn apply(&self, function: Function, x: Self::Frames) -> Self::Frames;
    /// Each channel's gain and bias, and then `function`.
    fn rescale(&self, affine: &S::Affine, function: Function, x: &Self::Frames) -> Self::Frames;
    fn add(&self, x: Self::Frames, other: &Self::Frames) -> Self::Frames;
    /// Multiplies each time by the one that `gate` has.
    fn gate(&self, x: Self::Frames, gate: &Self::Frames) -> Self::Frames;
    /// The channels of one, and then those of the other.
    fn concat(&self, first: &Self::Frames, second: &Self::Frames) -> Self::Frames;
    /// Lays each time's bins side by side, as channels. The operations below take only such frames.
    fn flatten(&self, x: Self::Frames) -> Self::Frames;
    /// The highest of each `count` times.
    fn max_pool(&self, x: &Self::Frames, count: usize) -> Self::Frames;
    /// Gives each channel a mean of 0 and a variance of 1 over time.
    fn standardise(&self, x: Self::Frames) -> Self::Frames;
    /// Over time.
    fn mean(&self, x: &Self::Frames) -> Self::Frames;
    /// The sample's standard deviation over time.
    fn deviation(&self, x: &Self::Frames) -> Self::Frames;
    /// An LSTM's hidden states. `gates` has the input's share of each time's four gates.
    fn recur(&self, filter: &S::Filter, gates: &Self::Frames, is_reversed: bool) -> Self::Frames;
}

pub trait Network<S: Storage>: Sized {
    /// The bins and channels of each time of the input.
    const INPUT: [usize; 2];

    fn forward<L: Layers<S>>(&self, layers: &L, x: L::Frames) -> L::Frames;
}

/// A network on a back end.
pub trait Loaded {
    /// An output for each input.
    fn run(&mut self, inputs: &[Vec<f32>]) -> Result<Vec<Vec<f32>>, Fault>;
}
