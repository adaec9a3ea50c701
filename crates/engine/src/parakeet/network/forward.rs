//! The FastConformer encoder's forward pass, written once over a few operations.
//!
//! In the subsampling a row is one frequency of one frame, and after it a whole frame. Convolutions and
//! attention never reach outside a row's own window.

use super::weights::{Layer, Weights};
use crate::ops::{Activation, Ops};

/// The operations that depend on which windows are being encoded.
pub trait Encoding<O: Ops> {
    type Table;
    type Positions;

    /// The spectrogram's convolution into channels, and then `downsample`. They are one operation because
    /// what lies between them is sixty-four times the size of a layer's input.
    fn stem(&mut self, stem: &Self::Table, depthwise: &Self::Table) -> O::Input;
    /// ReLU, and a depthwise convolution that halves both time and frequency.
    fn downsample(&mut self, depthwise: &Self::Table, x: O::Rows) -> O::Input;
    /// Lays each frame's frequencies side by side.
    fn flatten(&mut self, x: O::Input) -> O::Input;
    fn attend(&mut self, positions: &Self::Positions, queries_keys_values: O::Projected) -> O::Input;
    /// A gated linear unit, a depthwise convolution along time, and SiLU.
    fn convolve(&mut self, filter: &Self::Table, values_gates: O::Projected) -> O::Input;
    /// A layer norm whose result is the residual.
    fn normalise(&mut self, norm: &Self::Table, x: O::Rows) -> O::Rows;
}

/// Returns each frame's input to the joint network.
pub fn encode<O: Ops, E: Encoding<O>>(
    ops: &O,
    weights: &Weights<O::Linear, O::Norm, E::Table, E::Positions>,
    batch: &mut E,
) -> O::Rows {
    let mut x = subsample(ops, weights, batch);
    for layer in &weights.layers {
        x = conformer_layer(ops, layer, batch, x);
    }
    project(ops, weights, &x)
}

pub fn subsample<O: Ops, E: Encoding<O>>(
    ops: &O,
    weights: &Weights<O::Linear, O::Norm, E::Table, E::Positions>,
    batch: &mut E,
) -> O::Rows {
    let Weights { stem, depthwise, pointwise, embedding, .. } = weights;
    let x = ops.linear(&pointwise[0], &batch.stem(stem, &depthwise[0]));
    let x = ops.activate(&pointwise[1], &batch.downsample(&depthwise[1], x), Activation::Relu);
    ops.linear(embedding, &batch.flatten(x))
}

pub fn conformer_layer<O: Ops, E: Encoding<O>>(
    ops: &O,
    layer: &Layer<O::Linear, O::Norm, E::Table, E::Positions>,
    batch: &mut E,
    x: O::Rows,
) -> O::Rows {
    let x = layer.feed_forward[0].feed_forward(ops, x, Activation::Silu);
    let x = layer.attention.around(ops, x, |projected| batch.attend(&layer.positions, projected));
    let x = layer.convolution.around(ops, x, |projected| batch.convolve(&layer.filter, projected));
    let x = layer.feed_forward[1].feed_forward(ops, x, Activation::Silu);
    match &layer.norm {
        Some(norm) => batch.normalise(norm, x),
        None => x,
    }
}

pub fn project<O: Ops, T, P>(ops: &O, weights: &Weights<O::Linear, O::Norm, T, P>, x: &O::Rows) -> O::Rows {
    ops.linear(&weights.projection, &ops.norm(&weights.norm, x))
}
