//! Whisper's forward pass, written once over a few operations.
//!
//! Activations are matrices with a row for each position of each window. Only attention relates
//! rows to one another, and it never reaches outside a row's own window.

use super::weights::{EncoderLayer, Sublayer, Weights};

pub trait Ops {
    type Rows;
    /// Rows in the form that a matrix product reads.
    type Input;
    type Linear;
    type Norm;

    fn norm(&self, norm: &Self::Norm, x: &Self::Rows) -> Self::Input;
    fn linear(&self, layer: &Self::Linear, x: &Self::Input) -> Self::Rows;
    fn linear_gelu(&self, layer: &Self::Linear, x: &Self::Input) -> Self::Input;
    fn add_linear(&self, to: Self::Rows, layer: &Self::Linear, x: &Self::Input) -> Self::Rows;
    fn add_linear_gelu(&self, to: Self::Rows, layer: &Self::Linear, x: &Self::Input) -> Self::Rows;
}

/// The operations that depend on which windows are being encoded.
pub trait Encoding<O: Ops> {
    fn frames(&mut self) -> O::Input;
    /// Lays the three rows under each position's taps side by side.
    fn taps(&mut self, frames: O::Input) -> O::Input;
    fn position_embeddings(&mut self) -> O::Rows;
    fn attend(&mut self, queries_keys_values: O::Rows) -> O::Input;
    fn store_cross_kv(&mut self, layer: usize, keys_values: O::Rows);
}

/// The operations that depend on which tokens are being fed.
pub trait Decoding<O: Ops> {
    fn tokens(&mut self) -> O::Rows;
    /// Keeps the new keys and values, and attends to each token's own and earlier ones.
    fn attend(&mut self, layer: usize, queries_keys_values: O::Rows) -> O::Input;
    fn cross_attention(&mut self, layer: usize, queries: O::Rows) -> O::Input;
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
    let frames = ops.linear_gelu(first, &batch.frames());
    ops.add_linear_gelu(batch.position_embeddings(), second, &batch.taps(frames))
}

pub fn encoder_layer<O: Ops>(
    ops: &O,
    layer: &EncoderLayer<O::Linear, O::Norm>,
    batch: &mut impl Encoding<O>,
    x: O::Rows,
) -> O::Rows {
    let x = attention(ops, &layer.attention, x, |projected| batch.attend(projected));
    mlp(ops, &layer.mlp, x)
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
        x = attention(ops, &layer.attention, x, |projected| step.attend(index, projected));
        x = attention(ops, &layer.cross_attention, x, |queries| step.cross_attention(index, queries));
        x = mlp(ops, &layer.mlp, x);
    }
    ops.linear(&weights.output, &ops.norm(&weights.decoder_norm, &step.last(x)))
}

fn attention<O: Ops>(
    ops: &O,
    weights: &Sublayer<O::Linear, O::Norm>,
    x: O::Rows,
    attend: impl FnOnce(O::Rows) -> O::Input,
) -> O::Rows {
    let attended = attend(ops.linear(&weights.into, &ops.norm(&weights.norm, &x)));
    ops.add_linear(x, &weights.out, &attended)
}

fn mlp<O: Ops>(ops: &O, weights: &Sublayer<O::Linear, O::Norm>, x: O::Rows) -> O::Rows {
    let hidden = ops.linear_gelu(&weights.into, &ops.norm(&weights.norm, &x));
    ops.add_linear(x, &weights.out, &hidden)
}
