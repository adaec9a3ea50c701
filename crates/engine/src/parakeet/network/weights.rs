//! The model's parameters, arranged for `forward` and the transducer and stored however a back end likes.

use crate::ops::{Affine, Matrix, Role, Sublayer, Tensor, TensorFile};
use crate::parakeet::model::Model;

pub trait Storage {
    type Linear;
    /// A norm that comes before a product.
    type Norm;
    /// A filter, or a norm by itself.
    type Table;
    type Positions;
    type Error;

    fn linear(&self, matrix: Matrix) -> Result<Self::Linear, Self::Error>;
    fn norm(&self, affine: Affine) -> Self::Norm;
    fn table(&self, rows: Tensor) -> Result<Self::Table, Self::Error>;
    fn positions(&self, rows: Tensor, shift: Tensor) -> Result<Self::Positions, Self::Error>;

    fn sublayer(
        &self,
        norm: &Affine,
        into: Matrix,
        out: Matrix,
    ) -> Result<Sublayer<Self::Linear, Self::Norm>, Self::Error> {
        Ok(Sublayer { norm: self.norm(norm.clone()), into: self.linear(into)?, out: self.linear(out)? })
    }

    /// A sublayer with only SiLU between its products, so that its hidden units may be rearranged.
    fn feed_forward(
        &self,
        norm: &Affine,
        into: Matrix,
        out: Matrix,
    ) -> Result<Sublayer<Self::Linear, Self::Norm>, Self::Error> {
        self.sublayer(norm, into, out)
    }
}

pub struct Weights<L, N, T, P> {
    pub stem: T,
    pub depthwise: [T; 2],
    pub pointwise: [L; 2],
    /// From a frame's frequencies and channels to the encoder's width.
    pub embedding: L,
    pub layers: Vec<Layer<L, N, T, P>>,
    /// The last layer's norm.
    pub norm: N,
    /// To the joint network's width.
    pub projection: L,
    /// By layer: from its input and hidden state, side by side, to its input gate, forget gate, candidate and output gate.
    pub lstm: Vec<L>,
    /// From the LSTM's output to the joint network's width.
    pub prediction: L,
    /// To the logits of the tokens, and then of the durations.
    pub joint: L,
}

pub struct Layer<L, N, T, P> {
    pub feed_forward: [Sublayer<L, N>; 2],
    /// The first product gives queries, keys and values, side by side.
    pub attention: Sublayer<L, N>,
    pub positions: P,
    /// The first product gives values and their gates, side by side.
    pub convolution: Sublayer<L, N>,
    pub filter: T,
    /// `None` in the last layer, whose norm is `Weights::norm`.
    pub norm: Option<T>,
}

impl<L, N, T, P> Weights<L, N, T, P> {
    pub fn load<S>(Model { file, config, .. }: &Model, storage: &S) -> Result<Self, S::Error>
    where
        S: Storage<Linear = L, Norm = N, Table = T, Positions = P>,
    {
        let linear = |name: &str| storage.linear(matrix(file, name, None));
        let table = |name: &str| storage.table(file.tensor(name));
        let last = config.encoder.num_hidden_layers - 1;
        let layer = |index: usize| {
            let name = |part: &str| format!("encoder.layers.{index}.{part}");
            let sublayer = |store: fn(&S, &Affine, Matrix, Matrix) -> _,
                            norm: &str,
                            into: &str,
                            out: &str| {
                let norm = affine(file, &name(norm));
                store(storage, &norm, matrix(file, &name(into), Some(&norm)), matrix(file, &name(out), None))
            };
            let [positions, shift] =
                ["self_attn.positions", "self_attn.shift"].map(|part| file.tensor(&name(part)));
            let layer = Layer {
                feed_forward: [
                    sublayer(
                        S::feed_forward,
                        "norm_feed_forward1",
                        "feed_forward1.linear1",
                        "feed_forward1.linear2",
                    )?,
                    sublayer(
                        S::feed_forward,
                        "norm_feed_forward2",
                        "feed_forward2.linear1",
                        "feed_forward2.linear2",
                    )?,
                ],
                attention: sublayer(S::sublayer, "norm_self_att", "self_attn.qkv", "self_attn.o_proj")?,
                positions: storage.positions(positions, shift)?,
                convolution: sublayer(
                    S::sublayer,
                    "norm_conv",
                    "conv.pointwise_conv1",
                    "conv.pointwise_conv2",
                )?,
                filter: table(&name("conv.depthwise_conv"))?,
                norm: (index < last).then(|| table(&name("norm_out"))).transpose()?,
            };
            file.release_pages();
            Ok(layer)
        };
        let subsampling = |index: usize| format!("encoder.subsampling.layers.{index}");
        let norm = affine(file, &format!("encoder.layers.{last}.norm_out"));
        let lstm = (0..config.num_decoder_layers).map(|layer| linear(&format!("decoder.lstm.{layer}")));
        let weights = Self {
            stem: table(&subsampling(0))?,
            depthwise: [table(&subsampling(2))?, table(&subsampling(5))?],
            pointwise: [linear(&subsampling(3))?, linear(&subsampling(6))?],
            embedding: linear("encoder.subsampling.linear")?,
            layers: (0..=last).map(layer).collect::<Result<_, S::Error>>()?,
            projection: storage.linear(matrix(file, "encoder_projector", Some(&norm)))?,
            norm: storage.norm(norm),
            lstm: lstm.collect::<Result<_, S::Error>>()?,
            prediction: linear("decoder.decoder_projector")?,
            joint: storage.linear(Matrix { role: Role::Logits, ..matrix(file, "joint.head", None) })?,
        };
        file.release_pages();
        Ok(weights)
    }
}

/// `norm` is the norm whose result the layer multiplies.
fn matrix<'a>(file: &'a TensorFile, layer: &str, norm: Option<&'a Affine>) -> Matrix<'a> {
    let bias = file.tensor(&format!("{layer}.bias")).to_f32();
    let bias = bias.iter().any(|value| *value != 0.0).then_some(bias);
    Matrix { parts: vec![file.tensor(&format!("{layer}.weight"))], bias, norm, role: Role::Other }
}

fn affine(file: &TensorFile, norm: &str) -> Affine {
    let mut gain = file.tensor(norm).to_f32();
    let bias = gain.split_off(gain.len() / 2);
    Affine { gain, bias }
}
