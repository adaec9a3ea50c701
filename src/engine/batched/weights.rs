//! The model's parameters, arranged for `forward` and stored however a backend likes.

use crate::model::{Model, ModelFile, Tensor};

use super::Feed;

pub struct Weights<L, N> {
    pub convolutions: [L; 2],
    pub encoder: Vec<EncoderLayer<L, N>>,
    pub encoder_norm: N,
    pub decoder: Vec<DecoderLayer<L, N>>,
    pub decoder_norm: N,
    pub output: L,
}

pub struct EncoderLayer<L, N> {
    /// In: queries, keys and values, side by side.
    pub attention: Sublayer<L, N>,
    pub mlp: Sublayer<L, N>,
}

pub struct DecoderLayer<L, N> {
    /// In: queries, keys and values, side by side.
    pub attention: Sublayer<L, N>,
    /// In: queries only.
    pub audio_attention: Sublayer<L, N>,
    /// From the encoder's output to keys and values, side by side.
    pub audio_projection: L,
    pub mlp: Sublayer<L, N>,
}

/// The norm and the two products around an attention or a GELU.
pub struct Sublayer<L, N> {
    pub norm: N,
    pub into: L,
    pub out: L,
}

/// A linear layer in the file: one or more matrices stacked, with a row for each output.
pub struct Matrix<'a> {
    pub parts: Vec<Tensor<'a>>,
    pub bias: Option<Vec<f32>>,
    pub is_convolution: bool,
}

impl<'a> Matrix<'a> {
    fn stack(file: &'a ModelFile, names: &[String]) -> Self {
        let parts: Vec<_> = names.iter().map(|name| file.tensor(&format!("{name}.weight"))).collect();
        let biases: Vec<_> = names.iter().map(|name| file.optional_tensor(&format!("{name}.bias"))).collect();
        let or_zeros = |bias: &Option<Tensor>| bias.map_or_else(|| vec![0.0; parts[0].rows], Tensor::to_f32);
        let bias = biases.iter().any(Option::is_some).then(|| biases.iter().flat_map(or_zeros).collect());
        Self { parts, bias, is_convolution: names[0].contains(".conv") }
    }

    pub fn outputs(&self) -> usize {
        self.parts.len() * self.parts[0].rows
    }

    pub fn inputs(&self) -> usize {
        self.parts[0].columns
    }

    /// A convolution's row comes tap by tap, to match inputs that are frames side by side.
    pub fn read_row(&self, output: usize, row: &mut [f32]) {
        let rows = self.parts[0].rows;
        self.parts[output / rows].read_row(output % rows, row);
        if self.is_convolution {
            let by_tap: Vec<f32> = (0..3).flat_map(|tap| row[tap..].iter().step_by(3)).copied().collect();
            row.copy_from_slice(&by_tap);
        }
    }
}

impl<L, N> Weights<L, N> {
    /// `norm` is given the gain and the bias.
    pub fn load<'a>(
        file: &'a ModelFile,
        linear: impl Fn(Matrix<'a>) -> L,
        norm: impl Fn(Vec<f32>, Vec<f32>) -> N,
    ) -> Self {
        let linear = |prefix: &str, names: &[&str]| {
            linear(Matrix::stack(
                file,
                &names.iter().map(|name| format!("{prefix}.{name}")).collect::<Vec<_>>(),
            ))
        };
        let norm = |name: &str| {
            norm(
                file.tensor(&format!("{name}.weight")).to_f32(),
                file.tensor(&format!("{name}.bias")).to_f32(),
            )
        };
        let sublayer = |block: &str, name: &str, into: &[&str], out: &str| {
            let prefix = format!("{block}.{name}");
            Sublayer {
                norm: norm(&format!("{prefix}_ln")),
                into: linear(&prefix, into),
                out: linear(&prefix, &[out]),
            }
        };
        let attention = |block: &str| sublayer(block, "attn", &["query", "key", "value"], "out");
        let mlp = |block: &str| sublayer(block, "mlp", &["0"], "2");
        let blocks =
            |stack: &'static str, count| (0..count).map(move |index| format!("{stack}.blocks.{index}"));
        let decoder_layer = |block: String| DecoderLayer {
            attention: attention(&block),
            audio_attention: sublayer(&block, "cross_attn", &["query"], "out"),
            audio_projection: linear(&block, &["cross_attn.key", "cross_attn.value"]),
            mlp: mlp(&block),
        };
        Self {
            convolutions: ["conv1", "conv2"].map(|name| linear("encoder", &[name])),
            encoder: blocks("encoder", file.dims.encoder_layers)
                .map(|block| EncoderLayer { attention: attention(&block), mlp: mlp(&block) })
                .collect(),
            encoder_norm: norm("encoder.ln_post"),
            decoder: blocks("decoder", file.dims.decoder_layers).map(decoder_layer).collect(),
            decoder_norm: norm("decoder.ln"),
            output: linear("decoder", &["token_embedding"]),
        }
    }
}

/// Fills a row of `out` for each encoder position. Embeddings are looked up in the mapped file.
pub fn embed_places(model: &Model, places: &[usize], out: &mut [f32]) {
    let table = model.file.tensor("encoder.positional_embedding");
    places.iter().zip(out.chunks_mut(table.columns)).for_each(|(place, row)| table.read_row(*place, row));
}

/// Fills a row of `out` for each token of `feed`.
pub fn embed_tokens(model: &Model, feed: &Feed, out: &mut [f32]) {
    let tokens = model.file.tensor("decoder.token_embedding.weight");
    let positions = model.file.tensor("decoder.positional_embedding");
    let mut place = vec![0.0; tokens.columns];
    for ((token, position), row) in
        feed.tokens.iter().zip(feed.position..).zip(out.chunks_mut(tokens.columns))
    {
        tokens.read_row(*token as usize, row);
        positions.read_row(position, &mut place);
        row.iter_mut().zip(&place).for_each(|(value, place)| *value += place);
    }
}
