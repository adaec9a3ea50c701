//! Whisper's forward pass, written once over a few operations.
//!
//! Activations are matrices with a row for each position of each window. Only attention relates
//! rows to one another, and it never reaches outside a row's own window.

use super::weights::{EncoderLayer, Weights};
use crate::ops::{Activation, Ops};

/// The operations that depend on which windows are being encoded.
pub trait Encoding<O: Ops> {
    fn frames(&mut self) -> O::Input;
    /// Lays the three rows under each position's taps side by side.
    fn taps(&mut self, frames: O::Input) -> O::Input;
    fn position_embeddings(&mut self) -> O::Rows;
    fn attend(&mut self, queries_keys_values: O::Projected) -> O::Input;
    fn store_cross_kv(&mut self, layer: usize, keys_values: O::Rows);
}

/// The operations that depend on which tokens are being fed.
pub trait Decoding<O: Ops> {
    fn tokens(&mut self) -> O::Rows;
    /// Keeps the new keys and values, and attends to each token's own and earlier ones.
    fn attend(&mut self, layer: usize, queries_keys_values: O::Projected) -> O::Input;
    fn cross_attention(&mut self, layer: usize, queries: O::Projected) -> O::Input;
    /// Each feed's last row.
    fn last(&mut self, x: O::Rows) -> O::Rows;
}

pub fn encode<O: Ops>(ops: &O, weights: &Weights<O::Linear, O::Norm>, batch: &mut impl Encoding<O>) {
    let mut x = embed(ops, weights, batch);
    for layer in &weights.encoder {
        x = encoder_layer(ops, layer, batch, x);
    }
    project_cross_kv(ops, weights, batch, &x);
}

pub fn embed<O: Ops>(
    ops: &O,
    weights: &Weights<O::Linear, O::Norm>,
    batch: &mut impl Encoding<O>,
) -> O::Rows {
    let [first, second] = &weights.convolutions;
    let frames = ops.activate(first, &batch.frames(), Activation::Gelu);
    ops.add_linear_gelu(batch.position_embeddings(), second, &batch.taps(frames))
}

pub fn encoder_layer<O: Ops>(
    ops: &O,
    layer: &EncoderLayer<O::Linear, O::Norm>,
    batch: &mut impl Encoding<O>,
    x: O::Rows,
) -> O::Rows {
    let x = layer.attention.around(ops, x, |projected| batch.attend(projected));
    layer.mlp.feed_forward(ops, x, Activation::Gelu)
}

/// Projects the encoder's output into the keys and values that each decoder layer attends to.
pub fn project_cross_kv<O: Ops>(
    ops: &O,
    weights: &Weights<O::Linear, O::Norm>,
    batch: &mut impl Encoding<O>,
    x: &O::Rows,
) {
    let audio = ops.norm(&weights.encoder_norm, x);
    for (index, layer) in weights.decoder.iter().enumerate() {
        batch.store_cross_kv(index, ops.linear(&layer.cross_kv_projection, &audio));
    }
}

/// Returns a row of logits for each feed.
pub fn decode<O: Ops>(
    ops: &O,
    weights: &Weights<O::Linear, O::Norm>,
    step: &mut impl Decoding<O>,
) -> O::Rows {
    let mut x = step.tokens();
    for (index, layer) in weights.decoder.iter().enumerate() {
        x = layer.attention.around(ops, x, |projected| step.attend(index, projected));
        x = layer.cross_attention.around(ops, x, |queries| step.cross_attention(index, queries));
        x = layer.mlp.feed_forward(ops, x, Activation::Gelu);
    }
    ops.linear(&weights.output, &ops.norm(&weights.decoder_norm, &step.last(x)))
}
