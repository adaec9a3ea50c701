//! The model's parameters, arranged for `forward` and the transducer and stored however a back end likes.

use crate::ops::{Affine, Matrix, Role, Sublayer, Tensor, TensorFile};
use crate::parakeet::model::Model;
use crate::parakeet::model::checkpoint::Config;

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
    /// Indexed by `Product::index`.
    pub transducer: Vec<L>,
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

/// One of the transducer's matrix products.
#[derive(Clone, Copy, PartialEq)]
pub enum Product {
    /// From the input and hidden state of a layer of the LSTM, to its four gates.
    Gates(usize),
    /// From the LSTM's output to the joint network's width.
    Prediction,
    Logits,
}

impl Product {
    /// The values in a row of inputs, and in a row of outputs.
    pub fn sizes(self, config: &Config) -> [usize; 2] {
        let width = config.decoder_hidden_size;
        match self {
            Self::Prediction => [width, width],
            Self::Logits => [width, config.logits()],
            Self::Gates(_) => [2 * width, 4 * width],
        }
    }

    pub fn index(self) -> usize {
        match self {
            Self::Prediction => 0,
            Self::Logits => 1,
            Self::Gates(layer) => 2 + layer,
        }
    }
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
            let sublayer = |norm: &str, into: &str, out: &str| {
                let affine = affine(file, &name(norm));
                let into = storage.linear(matrix(file, &name(into), Some(&affine)))?;
                Ok(Sublayer { into, out: linear(&name(out))?, norm: storage.norm(affine) })
            };
            let [positions, shift] =
                ["self_attn.positions", "self_attn.shift"].map(|part| file.tensor(&name(part)));
            let layer = Layer {
                feed_forward: [
                    sublayer("norm_feed_forward1", "feed_forward1.linear1", "feed_forward1.linear2")?,
                    sublayer("norm_feed_forward2", "feed_forward2.linear1", "feed_forward2.linear2")?,
                ],
                attention: sublayer("norm_self_att", "self_attn.qkv", "self_attn.o_proj")?,
                positions: storage.positions(positions, shift)?,
                convolution: sublayer("norm_conv", "conv.pointwise_conv1", "conv.pointwise_conv2")?,
                filter: table(&name("conv.depthwise_conv"))?,
                norm: (index < last).then(|| table(&name("norm_out"))).transpose()?,
            };
            file.release_pages();
            Ok(layer)
        };
        let subsampling = |index: usize| format!("encoder.subsampling.layers.{index}");
        let norm = affine(file, &format!("encoder.layers.{last}.norm_out"));
        let lstm = (0..config.num_decoder_layers).map(|layer| format!("decoder.lstm.{layer}"));
        let transducer = ["decoder.decoder_projector".into(), "joint.head".into()].into_iter().chain(lstm);
        let weights = Self {
            stem: table(&subsampling(0))?,
            depthwise: [table(&subsampling(2))?, table(&subsampling(5))?],
            pointwise: [linear(&subsampling(3))?, linear(&subsampling(6))?],
            embedding: linear("encoder.subsampling.linear")?,
            layers: (0..=last).map(layer).collect::<Result<_, S::Error>>()?,
            projection: storage.linear(matrix(file, "encoder_projector", Some(&norm)))?,
            norm: storage.norm(norm),
            transducer: transducer.map(|name: String| linear(&name)).collect::<Result<_, S::Error>>()?,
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
