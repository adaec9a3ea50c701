//! The model's parameters, arranged for `forward` and stored however a backend likes.

use crate::ops::{Affine, Matrix, Role, Sublayer, Tensor, TensorFile};
use crate::whisper::model::Model;

pub struct Weights<L, N> {
    pub convolutions: [L; 2],
    pub encoder: Vec<EncoderLayer<L, N>>,
    pub encoder_norm: N,
    pub decoder: Vec<DecoderLayer<L, N>>,
    pub decoder_norm: N,
    pub output: L,
}

pub struct EncoderLayer<L, N> {
    /// The first product gives queries, keys and values, side by side.
    pub attention: Sublayer<L, N>,
    pub mlp: Sublayer<L, N>,
}

pub struct DecoderLayer<L, N> {
    /// The first product gives queries, keys and values, side by side.
    pub attention: Sublayer<L, N>,
    /// The first product gives queries only.
    pub cross_attention: Sublayer<L, N>,
    /// From the encoder's output to keys and values, side by side.
    pub cross_kv_projection: L,
    pub mlp: Sublayer<L, N>,
}

impl<L, N> Weights<L, N> {
    pub fn load<E>(
        Model { file, header, .. }: &Model,
        linear: impl Fn(Matrix) -> Result<L, E>,
        norm: impl Fn(Affine) -> N,
    ) -> Result<Self, E> {
        let linear = |prefix: &str, names: &[&str], norm: Option<&Affine>, role: Role| {
            let names: Vec<_> = names.iter().map(|name| format!("{prefix}.{name}")).collect();
            linear(stack(file, &names, norm, role))
        };
        let affine = |name: &str| Affine {
            gain: file.tensor(&format!("{name}.weight")).to_f32(),
            bias: file.tensor(&format!("{name}.bias")).to_f32(),
        };
        let sublayer = |block: &str, name: &str, into: &[&str], out: &str| {
            let prefix = format!("{block}.{name}");
            let affine = affine(&format!("{block}.{name}_ln"));
            let role = if block.starts_with("decoder") { Role::DecoderResidual } else { Role::Other };
            Ok(Sublayer {
                into: linear(&prefix, into, Some(&affine), Role::Other)?,
                out: linear(&prefix, &[out], None, role)?,
                norm: norm(affine),
            })
        };
        let attention = |block: &str| sublayer(block, "attn", &["query", "key", "value"], "out");
        let mlp = |block: &str| sublayer(block, "mlp", &["0"], "2");
        let blocks =
            |stack: &'static str, count| (0..count).map(move |index| format!("{stack}.blocks.{index}"));
        let encoder_norm = affine("encoder.ln_post");
        let decoder_norm = affine("decoder.ln");
        let encoder_layer =
            |block: String| Ok(EncoderLayer { attention: attention(&block)?, mlp: mlp(&block)? });
        let decoder_layer = |block: String| {
            let keys_values = ["cross_attn.key", "cross_attn.value"];
            Ok(DecoderLayer {
                attention: attention(&block)?,
                cross_attention: sublayer(&block, "cross_attn", &["query"], "out")?,
                cross_kv_projection: linear(&block, &keys_values, Some(&encoder_norm), Role::Other)?,
                mlp: mlp(&block)?,
            })
        };
        let convolution = |name: &str| linear("encoder", &[name], None, Role::Convolution);
        let encoder = blocks("encoder", header.dims.encoder_layers).map(encoder_layer);
        let decoder = blocks("decoder", header.dims.decoder_layers).map(decoder_layer);
        Ok(Self {
            convolutions: [convolution("conv1")?, convolution("conv2")?],
            encoder: encoder.collect::<Result<_, E>>()?,
            decoder: decoder.collect::<Result<_, E>>()?,
            output: linear("decoder", &["token_embedding"], Some(&decoder_norm), Role::Embedding)?,
            encoder_norm: norm(encoder_norm),
            decoder_norm: norm(decoder_norm),
        })
    }
}

fn stack<'a>(file: &'a TensorFile, names: &[String], norm: Option<&'a Affine>, role: Role) -> Matrix<'a> {
    let parts: Vec<_> = names.iter().map(|name| file.tensor(&format!("{name}.weight"))).collect();
    let optional = |name: String| file.locations.contains_key(&name).then(|| file.tensor(&name));
    let biases: Vec<_> = names.iter().map(|name| optional(format!("{name}.bias"))).collect();
    let or_zeros = |bias: &Option<Tensor>| bias.map_or_else(|| vec![0.0; parts[0].rows], Tensor::to_f32);
    let bias = biases.iter().any(Option::is_some).then(|| biases.iter().flat_map(or_zeros).collect());
    Matrix { parts, bias, norm, role }
}
