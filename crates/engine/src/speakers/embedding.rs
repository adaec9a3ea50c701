//! CAM++ (3D-Speaker, Apache-2.0): residual convolutions over the spectrogram, three blocks of densely connected layers, and
//! their statistics over time.

use anyhow::Result;

use super::archive::Archive;
use super::features::BINS;
use super::layers::Function::{Relu, Sigmoid};
use super::layers::{Layers, Network, Storage};
use crate::ops::Taps;

const PADDED: Taps = Taps { pads: true, ..Taps::ONE };
const HALVING_BINS: Taps = Taps { stride: [1, 2], ..PADDED };
const DILATIONS: [usize; 3] = [1, 2, 2];

pub struct Embedding<S: Storage> {
    stem: S::Filter,
    residuals: Vec<Residual<S>>,
    last_halving: S::Filter,
    entry: S::Filter,
    blocks: Vec<DenseBlock<S>>,
    norm: S::Affine,
    projection: S::Filter,
}

struct Residual<S: Storage> {
    filters: [S::Filter; 2],
    shortcut: Option<S::Filter>,
}

struct DenseBlock<S: Storage> {
    layers: Vec<DenseLayer<S>>,
    norm: S::Affine,
    transition: S::Filter,
}

struct DenseLayer<S: Storage> {
    norm: S::Affine,
    bottleneck: S::Filter,
    local: S::Filter,
    /// From the mean over time to a gate for each of `local`'s outputs.
    context: [S::Filter; 2],
}

impl<S: Storage> Embedding<S> {
    pub fn load(archive: &Archive, storage: &S) -> Result<Self> {
        let mut stem = archive.normalised_convolution("head.conv1", "head.bn1", PADDED)?;
        stem.weights = stem.weights.iter().flat_map(|weight| [*weight, 0.0]).collect();
        let last_halving = archive.normalised_convolution("head.conv2", "head.bn2", HALVING_BINS)?;
        let halving_time = Taps { stride: [2, 1], ..PADDED };
        let mut entry = archive.normalised_convolution(
            "xvector.tdnn.linear",
            "xvector.tdnn.nonlinear.batchnorm",
            halving_time,
        )?;
        // PyTorch flattens by channel and then bin, and `Layers::flatten` the other way round.
        let channels = last_halving.bias.len();
        let bins = BINS / 8;
        for tap in entry.weights.chunks_mut(bins * channels) {
            let by_channel = tap.to_vec();
            tap.iter_mut()
                .enumerate()
                .for_each(|(at, weight)| *weight = by_channel[at % channels * bins + at / channels]);
        }
        let residual = |name| Residual::load(archive, storage, &format!("head.{name}"));
        let block = |(number, dilation)| DenseBlock::load(archive, storage, number, dilation);
        let projection = archive.normalised_convolution(
            "xvector.dense.linear",
            "xvector.dense.nonlinear.batchnorm",
            Taps::ONE,
        )?;
        Ok(Self {
            stem: storage.filter(stem)?,
            residuals: ["layer1.0", "layer1.1", "layer2.0", "layer2.1"]
                .into_iter()
                .map(residual)
                .collect::<Result<_>>()?,
            last_halving: storage.filter(last_halving)?,
            entry: storage.filter(entry)?,
            blocks: (1..).zip(DILATIONS).map(block).collect::<Result<_>>()?,
            norm: storage.affine(archive.batch_norm("xvector.out_nonlinear.batchnorm")?)?,
            projection: storage.filter(projection)?,
        })
    }
}

impl<S: Storage> Residual<S> {
    fn load(archive: &Archive, storage: &S, name: &str) -> Result<Self> {
        let filter = |layer: &str, norm: &str, taps| {
            storage.filter(archive.normalised_convolution(
                &format!("{name}.{layer}"),
                &format!("{name}.{norm}"),
                taps,
            )?)
        };
        let halves = archive.has(&format!("{name}.shortcut.0.weight"));
        Ok(Self {
            filters: [
                filter("conv1", "bn1", if halves { HALVING_BINS } else { PADDED })?,
                filter("conv2", "bn2", PADDED)?,
            ],
            shortcut: halves.then(|| filter("shortcut.0", "shortcut.1", HALVING_BINS)).transpose()?,
        })
    }
}

impl<S: Storage> DenseBlock<S> {
    fn load(archive: &Archive, storage: &S, number: usize, dilation: usize) -> Result<Self> {
        let layer = |name: String| {
            let gating = |part: &str, taps| archive.convolution(&format!("{name}.cam_layer.{part}"), taps);
            let bottleneck = archive.normalised_convolution(
                &format!("{name}.linear1"),
                &format!("{name}.nonlinear2.batchnorm"),
                Taps::ONE,
            )?;
            // The context is the whole input's mean plus that of its two seconds, and no input is longer than that.
            let mut context = gating("linear1", Taps::ONE)?;
            context.weights.iter_mut().for_each(|weight| *weight *= 2.0);
            Ok(DenseLayer {
                norm: storage.affine(archive.batch_norm(&format!("{name}.nonlinear1.batchnorm"))?)?,
                bottleneck: storage.filter(bottleneck)?,
                local: storage.filter(gating("linear_local", Taps { dilation, ..PADDED })?)?,
                context: [storage.filter(context)?, storage.filter(gating("linear2", Taps::ONE)?)?],
            })
        };
        let names = (1..).map(|layer| format!("xvector.block{number}.tdnnd{layer}"));
        let names = names.take_while(|name| archive.has(&format!("{name}.linear1.weight")));
        Ok(Self {
            layers: names.map(layer).collect::<Result<_>>()?,
            norm: storage
                .affine(archive.batch_norm(&format!("xvector.transit{number}.nonlinear.batchnorm"))?)?,
            transition: storage
                .filter(archive.convolution(&format!("xvector.transit{number}.linear"), Taps::ONE)?)?,
        })
    }
}

/// From `Banks::of` to a voice print of any length.
impl<S: Storage> Network<S> for Embedding<S> {
    const INPUT: [usize; 2] = [BINS, 2];

    fn forward<L: Layers<S>>(&self, layers: &L, x: L::Frames) -> L::Frames {
        let rectified = |filter, x: &L::Frames| layers.apply(Relu, layers.convolve(filter, x));
        let mut x = rectified(&self.stem, &x);
        for Residual { filters: [first, second], shortcut } in &self.residuals {
            let change = layers.convolve(second, &rectified(first, &x));
            let halved = shortcut.as_ref().map(|filter| layers.convolve(filter, &x));
            x = layers.apply(Relu, layers.add(change, halved.as_ref().unwrap_or(&x)));
        }
        x = rectified(&self.entry, &layers.flatten(rectified(&self.last_halving, &x)));
        for block in &self.blocks {
            for DenseLayer { norm, bottleneck, local, context: [narrow, widen] } in &block.layers {
                let hidden = rectified(bottleneck, &layers.rescale(norm, Relu, &x));
                let gate = layers.convolve(widen, &rectified(narrow, &layers.mean(&hidden)));
                x = layers
                    .concat(&x, &layers.gate(layers.convolve(local, &hidden), &layers.apply(Sigmoid, gate)));
            }
            x = layers.convolve(&block.transition, &layers.rescale(&block.norm, Relu, &x));
        }
        let x = layers.rescale(&self.norm, Relu, &x);
        layers.convolve(&self.projection, &layers.concat(&layers.mean(&x), &layers.deviation(&x)))
    }
}
