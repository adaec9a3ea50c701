//! pyannote's segmentation 3.0 (CNRS, MIT): band-pass filters, two convolutions, bidirectional LSTMs and a classifier.

use anyhow::Result;

use super::archive::Archive;
use super::layers::{Function, Layers, Network, Storage};
use crate::ops::{Convolution, Taps};

/// The filters move by this many samples, which the network takes as the channels of one time.
const STRIDE: usize = 10;
const POOL: usize = 3;
/// In hertz: the least that a filter's lower edge, and its width, can be.
const LEAST_HZ: f32 = 50.0;
const HIGHEST_HZ: f32 = 8000.0;

pub struct Segmentation<S: Storage> {
    /// Each with the instance norm after it.
    convolutions: Vec<(S::Filter, S::Affine)>,
    /// Forwards and backwards.
    lstms: Vec<[Lstm<S>; 2]>,
    hidden: [S::Filter; 2],
    classifier: S::Filter,
}

struct Lstm<S: Storage> {
    input: S::Filter,
    recurrent: S::Filter,
}

impl<S: Storage> Segmentation<S> {
    pub fn load(archive: &Archive, storage: &S) -> Result<Self> {
        let plain = |name: &str| storage.filter(archive.convolution(name, Taps::ONE)?);
        let convolution = |index: usize| {
            let filter = match index {
                0 => storage.filter(band_passes(archive)?)?,
                _ => plain(&format!("sincnet.conv1d.{index}"))?,
            };
            Ok((filter, storage.affine(archive.affine(&format!("sincnet.norm1d.{index}"))?)?))
        };
        let lstm = |suffix: String| {
            let half = |half: &str| {
                let values = |kind: &str| {
                    archive.get(&format!("lstm.{kind}_{half}_{suffix}")).map(|it| it.values.clone())
                };
                storage.filter(Convolution {
                    taps: Taps::ONE,
                    weights: values("weight")?,
                    bias: values("bias")?,
                })
            };
            anyhow::Ok(Lstm { input: half("ih")?, recurrent: half("hh")? })
        };
        let layers = (0..).take_while(|layer| archive.has(&format!("lstm.bias_ih_l{layer}")));
        let both = |layer: usize| Ok([lstm(format!("l{layer}"))?, lstm(format!("l{layer}_reverse"))?]);
        Ok(Self {
            convolutions: (0..3).map(convolution).collect::<Result<_>>()?,
            lstms: layers.map(both).collect::<Result<_>>()?,
            hidden: [plain("linear.0")?, plain("linear.1")?],
            classifier: plain("classifier")?,
        })
    }
}

/// An even filter for each band, and then an odd one for each. The waveform's gain and bias are folded in.
fn band_passes(archive: &Archive) -> Result<Convolution> {
    let part = |name: &str| archive.get(&format!("sincnet.conv1d.0.filterbank.{name}")).map(|it| &it.values);
    let lows = part("low_hz_")?;
    let widths = part("band_hz_")?;
    // Both are for the taps before the middle one. A phase is for a tone of 1 Hz.
    let window = part("window_")?;
    let phases = part("n_")?;
    let waveform = archive.affine("sincnet.wav_norm1d")?;
    let times = (2 * window.len() + 1).div_ceil(STRIDE);
    let taps = Taps { size: [times, 1], ..Taps::ONE };
    let mut layer = Convolution { taps, weights: Vec::new(), bias: Vec::new() };
    for is_even in [true, false] {
        for (low, width) in lows.iter().zip(widths) {
            let low = LEAST_HZ + low.abs();
            let high = (low + LEAST_HZ + width.abs()).min(HIGHEST_HZ);
            let integral = |angle: f32| if is_even { angle.sin() } else { -angle.cos() };
            let tap = |(phase, weight): (&f32, &f32)| {
                (integral(high * phase) - integral(low * phase)) / (phase * (high - low)) * weight
            };
            let before: Vec<f32> = phases.iter().zip(window).map(tap).collect();
            let after = before.iter().rev().map(|tap| if is_even { *tap } else { -tap });
            let mut row: Vec<f32> = before.iter().copied().chain([f32::from(is_even)]).chain(after).collect();
            row.resize(times * STRIDE, 0.0);
            layer.bias.push(waveform.bias[0] * row.iter().sum::<f32>());
            layer.weights.extend(row.iter().map(|tap| tap * waveform.gain[0]));
        }
    }
    Ok(layer)
}

/// From standardised samples to each frame's logits.
impl<S: Storage> Network<S> for Segmentation<S> {
    const INPUT: [usize; 2] = [1, STRIDE];

    fn forward<L: Layers<S>>(&self, layers: &L, mut x: L::Frames) -> L::Frames {
        for (index, (filter, norm)) in self.convolutions.iter().enumerate() {
            x = layers.convolve(filter, &x);
            if index == 0 {
                x = layers.apply(Function::Abs, x);
            }
            x = layers.rescale(norm, Function::LeakyRelu, &layers.standardise(layers.max_pool(&x, POOL)));
        }
        for [forwards, backwards] in &self.lstms {
            let run = |lstm: &Lstm<S>, is_reversed| {
                layers.recur(&lstm.recurrent, &layers.convolve(&lstm.input, &x), is_reversed)
            };
            x = layers.concat(&run(forwards, false), &run(backwards, true));
        }
        for filter in &self.hidden {
            x = layers.apply(Function::LeakyRelu, layers.convolve(filter, &x));
        }
        layers.convolve(&self.classifier, &x)
    }
}
