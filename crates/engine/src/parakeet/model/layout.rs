//! The matrices of a converted file, and how each is made from the checkpoint's tensors.
//!
//! Whatever depends on no audio is done here, once. Constant factors and batch norms are folded into
//! weights, products of one input are stacked, and the relative positions are projected. A filter has a row
//! of channels for each tap, and then one for its bias.

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::checkpoint::Config;
use super::frames::MAX_FRAMES;
use crate::checkpoint::conversion::{Tensors, find_tensor, to_f32};
use crate::ggml::Type;
use crate::ops::tensor::dot;

/// Part of a converted file's name: raise it when the output changes.
pub const VERSION: u32 = 1;
/// A layer's rows of positions: for keys from `MAX_FRAMES - 1` before the query to as many after it.
pub const DISTANCES: usize = 2 * MAX_FRAMES - 1;

type Recipe = Box<dyn Fn(&Source) -> Result<Vec<f32>>>;

pub struct Entry {
    pub name: String,
    pub kind: Type,
    pub rows: usize,
    pub columns: usize,
    pub recipe: Recipe,
}

pub struct Source<'a>(pub Tensors<'a>);

impl Source<'_> {
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = find_tensor(&self.0, name, shape)?;
        to_f32(tensor.dtype(), tensor.data()).with_context(|| format!("the tensor {name}"))
    }

    fn weight(&self, layer: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.read(&format!("{layer}.weight"), shape)
    }

    /// Zeros if the layer has none.
    fn bias(&self, layer: &str, outputs: usize) -> Result<Vec<f32>> {
        let name = format!("{layer}.bias");
        if self.0.contains_key(&name) { self.read(&name, &[outputs]) } else { Ok(vec![0.0; outputs]) }
    }

    /// `taps` is the shape of one channel's weights.
    fn filter(&self, layer: &str, channels: usize, taps: &[usize]) -> Result<Vec<f32>> {
        let weights = self.weight(layer, &[&[channels], taps].concat())?;
        Ok([transposed(&weights, taps.iter().product()), self.bias(layer, channels)?].concat())
    }
}

/// All matrices, in the order of the file.
pub fn entries(config: &Config) -> Vec<Entry> {
    let mut layout = Layout(Vec::new());
    layout.subsampling(config);
    (0..config.encoder.num_hidden_layers).for_each(|index| layout.conformer_layer(config, index));
    layout.transducer(config);
    layout.0
}

struct Layout(Vec<Entry>);

impl Layout {
    fn add(
        &mut self,
        name: String,
        kind: Type,
        [rows, columns]: [usize; 2],
        recipe: impl Fn(&Source) -> Result<Vec<f32>> + 'static,
    ) {
        self.0.push(Entry { name, kind, rows, columns, recipe: Box::new(recipe) });
    }

    /// A layer of the checkpoint, under its own name, times `factor`.
    fn linear(&mut self, name: String, kind: Type, shape: [usize; 2], factor: f32) {
        let layer = name.clone();
        self.add(format!("{name}.weight"), kind, shape, move |source| {
            Ok(scaled(source.weight(&layer, &shape)?, factor))
        });
        self.bias(name, shape[0], factor);
    }

    fn bias(&mut self, name: String, outputs: usize, factor: f32) {
        self.add(format!("{name}.bias"), Type::F32, [1, outputs], move |source| {
            Ok(scaled(source.bias(&name, outputs)?, factor))
        });
    }

    /// A row for the gain and one for the bias.
    fn norm(&mut self, name: String, width: usize) {
        self.add(name.clone(), Type::F32, [2, width], move |source| {
            Ok([source.weight(&name, &[width])?, source.bias(&name, width)?].concat())
        });
    }

    fn subsampling(&mut self, config: &Config) {
        let channels = config.encoder.subsampling_conv_channels;
        let width = config.encoder.hidden_size;
        for index in [0, 2, 5] {
            let name = format!("encoder.subsampling.layers.{index}");
            self.add(name.clone(), Type::F32, [10, channels], move |source| {
                source.filter(&name, channels, &[3, 3])
            });
        }
        // These two are f32, because they get more rows than CUDA's products in f16 take.
        for index in [3, 6] {
            self.linear(format!("encoder.subsampling.layers.{index}"), Type::F32, [channels, channels], 1.0);
        }
        // The checkpoint's inputs go by channel and then by frequency, and ours the other way round.
        let name = "encoder.subsampling.linear";
        let bins = config.encoder.num_mel_bins.div_ceil(8);
        let shape = [width, channels * bins];
        let factor = if config.encoder.scale_input { (width as f32).sqrt() } else { 1.0 };
        self.add(format!("{name}.weight"), Type::F16, shape, move |source| {
            let weights = scaled(source.weight(name, &shape)?, factor);
            Ok(weights.chunks(shape[1]).flat_map(|row| transposed(row, bins)).collect())
        });
        self.bias(name.to_owned(), width, factor);
    }

    fn conformer_layer(&mut self, config: &Config, index: usize) {
        let width = config.encoder.hidden_size;
        let inner = config.encoder.intermediate_size;
        let name = |part: &str| format!("encoder.layers.{index}.{part}");
        for norm in ["feed_forward1", "self_att", "conv", "feed_forward2", "out"] {
            self.norm(name(&format!("norm_{norm}")), width);
        }
        for half_step in ["feed_forward1", "feed_forward2"] {
            self.linear(name(&format!("{half_step}.linear1")), Type::F16, [inner, width], 1.0);
            self.linear(name(&format!("{half_step}.linear2")), Type::F16, [width, inner], 0.5);
        }
        self.attention(config, name("self_attn"));
        self.linear(name("conv.pointwise_conv1"), Type::F16, [2 * width, width], 1.0);
        self.linear(name("conv.pointwise_conv2"), Type::F16, [width, width], 1.0);
        let conv = name("conv");
        let taps = config.encoder.conv_kernel_size;
        self.add(name("conv.depthwise_conv"), Type::F32, [taps + 1, width], move |source| {
            let mut filter = source.filter(&format!("{conv}.depthwise_conv"), width, &[taps])?;
            let norm = |part: &str| source.read(&format!("{conv}.norm.{part}"), &[width]);
            let [gain, bias, mean, variance] =
                [norm("weight")?, norm("bias")?, norm("running_mean")?, norm("running_var")?];
            for (at, value) in filter.iter_mut().enumerate() {
                let channel = at % width;
                let factor = gain[channel] / (variance[channel] + 1e-5).sqrt();
                *value = if at < taps * width {
                    *value * factor
                } else {
                    (*value - mean[channel]) * factor + bias[channel]
                };
            }
            Ok(filter)
        });
    }

    /// Queries get the bias for keys, `u`. `shift` takes them from there to the bias for positions, `v`.
    fn attention(&mut self, config: &Config, name: String) {
        let width = config.encoder.hidden_size;
        let square = [width, width];
        let heads = [config.encoder.num_attention_heads, config.encoder.head_width()];
        let part = |part: &str| format!("{name}.{part}");
        let projections = ["q_proj", "k_proj", "v_proj"].map(part);
        let layers = projections.clone();
        let u = part("bias_u");
        let v = part("bias_v");
        self.add(part("qkv.weight"), Type::F16, [3 * width, width], move |source| {
            Ok(layers.iter().map(|layer| source.weight(layer, &square)).collect::<Result<Vec<_>>>()?.concat())
        });
        let key_bias = u.clone();
        self.add(part("qkv.bias"), Type::F32, [1, 3 * width], move |source| {
            let biases = projections.iter().map(|layer| source.bias(layer, width));
            Ok(added(biases.collect::<Result<Vec<_>>>()?.concat(), &source.read(&key_bias, &heads)?))
        });
        self.add(part("shift"), Type::F32, [1, width], move |source| {
            Ok(added(source.read(&v, &heads)?, &scaled(source.read(&u, &heads)?, -1.0)))
        });
        let projection = part("relative_k_proj");
        self.add(part("positions"), Type::F16, [DISTANCES, width], move |source| {
            let weights = source.weight(&projection, &square)?;
            let project = |row: usize| {
                let sinusoids = sinusoids((MAX_FRAMES - 1) as f64 - row as f64, width);
                weights.chunks(width).map(move |weights| dot(weights, &sinusoids))
            };
            Ok((0..DISTANCES).into_par_iter().flat_map_iter(project).collect())
        });
        self.linear(part("o_proj"), Type::F16, square, 1.0);
    }

    fn transducer(&mut self, config: &Config) {
        let width = config.decoder_hidden_size;
        let table = [config.vocab_size, config.decoder_hidden_size];
        self.linear("encoder_projector".into(), Type::F16, [width, config.encoder.hidden_size], 1.0);
        self.add("decoder.embedding".into(), Type::F16, table, move |source| {
            source.weight("decoder.embedding", &table)
        });
        // A layer's input and its hidden state side by side make one product.
        for layer in 0..config.num_decoder_layers {
            let read = move |source: &Source, kind: &str, shape: &[usize]| -> Result<[Vec<f32>; 2]> {
                let read = |from: &str| source.read(&format!("decoder.lstm.{kind}_{from}_l{layer}"), shape);
                Ok([read("ih")?, read("hh")?])
            };
            let shape = [4 * width, 2 * width];
            self.add(format!("decoder.lstm.{layer}.weight"), Type::F16, shape, move |source| {
                let [input, hidden] = read(source, "weight", &[4 * width, width])?;
                let rows = input.chunks(width).zip(hidden.chunks(width));
                Ok(rows.flat_map(|(a, b)| [a, b].concat()).collect())
            });
            self.add(format!("decoder.lstm.{layer}.bias"), Type::F32, [1, 4 * width], move |source| {
                let [input, hidden] = read(source, "bias", &[4 * width])?;
                Ok(added(input, &hidden))
            });
        }
        self.linear("decoder.decoder_projector".into(), Type::F16, [width, width], 1.0);
        self.linear("joint.head".into(), Type::F16, [config.logits(), width], 1.0);
    }
}

/// Sines and cosines in turn, for a key that lies `distance` frames before the query.
fn sinusoids(distance: f64, width: usize) -> Vec<f32> {
    let angles = (0..width).step_by(2).map(|at| distance * 10_000f64.powf(-(at as f64) / width as f64));
    angles.flat_map(|angle| [angle.sin() as f32, angle.cos() as f32]).collect()
}

fn transposed(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}

fn scaled(mut values: Vec<f32>, factor: f32) -> Vec<f32> {
    values.iter_mut().for_each(|value| *value *= factor);
    values
}

/// `terms` go to the first values.
fn added(mut values: Vec<f32>, terms: &[f32]) -> Vec<f32> {
    values.iter_mut().zip(terms).for_each(|(value, term)| *value += term);
    values
}
