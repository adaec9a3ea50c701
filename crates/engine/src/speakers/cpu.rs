//! The speaker models on the tuned kernels. Each input runs on one thread, since its layers are too small to divide.

use std::sync::Arc;

use anyhow::Result;
use rayon::ThreadPool;
use rayon::prelude::*;
use whisperq_model::Fault;

use super::layers::{Function, INSTANCE_NORM_EPSILON, LEAKY_SLOPE, Layers, Loaded, Network, Storage};
use crate::ops::cpu::Cpu;
use crate::ops::cpu::kernels::{Frames, PatchFilter, Recycler, Simd, lstm_cell};
use crate::ops::{Affine, Convolution};

pub struct Tuned<S, N> {
    pub simd: S,
    pub pool: Arc<ThreadPool>,
    pub network: N,
}

impl<S: Simd, N: Network<Cpu<S>> + Sync> Loaded for Tuned<S, N> {
    fn run(&mut self, inputs: &[Vec<f32>]) -> Result<Vec<Vec<f32>>, Fault> {
        thread_local! {
            /// Each thread reuses its own memory, which stays in its caches.
            static RECYCLER: Recycler = Recycler::default();
        }
        let [bins, channels] = N::INPUT;
        let run = |input: &Vec<f32>| {
            let ops = Cpu { simd: self.simd, recycler: RECYCLER.with(Clone::clone) };
            let mut x = Frames::new(&ops.recycler, input.len() / (bins * channels), bins, channels);
            x.values.copy_from_slice(input);
            self.network.forward(&ops, x).values.to_vec()
        };
        Ok(self.pool.install(|| inputs.par_iter().with_max_len(1).map(run).collect()))
    }
}

impl<S: Simd> Storage for Cpu<S> {
    type Filter = PatchFilter<S>;
    type Affine = Affine;

    fn filter(&self, layer: Convolution) -> Result<PatchFilter<S>> {
        Ok(PatchFilter::new(self.simd, &layer))
    }

    fn affine(&self, affine: Affine) -> Result<Affine> {
        Ok(affine)
    }
}

#[inline(always)]
fn apply(function: Function, values: &mut [f32]) {
    let values = values.iter_mut();
    match function {
        Function::Relu => values.for_each(|x| *x = if *x > 0.0 { *x } else { 0.0 }),
        Function::LeakyRelu => values.for_each(|x| *x = if *x > 0.0 { *x } else { LEAKY_SLOPE * *x }),
        Function::Abs => values.for_each(|x| *x = x.abs()),
        Function::Sigmoid => values.for_each(|x| *x = 1.0 / (1.0 + (-*x).exp())),
    }
}

/// Combines each of `values` with the one of `row` that is in its column.
fn by_column<S: Simd>(simd: S, values: &mut [f32], row: &[f32], combine: impl Fn(f32, f32) -> f32) {
    simd.run(
        #[inline(always)]
        || {
            for own in values.chunks_exact_mut(row.len()) {
                own.iter_mut().zip(row).for_each(|(value, other)| *value = combine(*value, *other));
            }
        },
    )
}

/// Each channel's sum over time of `term`, which is also given the channel's entry in `row`.
fn column_sums<S: Simd>(ops: &Cpu<S>, x: &Frames, row: &[f32], term: impl Fn(f32, f32) -> f32) -> Frames {
    let mut out = Frames::new(&ops.recycler, 1, 1, x.channels);
    let sums = &mut out.values[..];
    sums.fill(0.0);
    ops.simd.run(
        #[inline(always)]
        || {
            for own in x.values.chunks_exact(x.channels) {
                sums.iter_mut()
                    .zip(own)
                    .zip(row)
                    .for_each(|((sum, value), other)| *sum += term(*value, *other));
            }
        },
    );
    out
}

impl<S: Simd> Layers<Self> for Cpu<S> {
    type Frames = Frames;

    fn convolve(&self, filter: &PatchFilter<S>, x: &Frames) -> Frames {
        filter.apply(x, &self.recycler)
    }

    fn apply(&self, function: Function, mut x: Frames) -> Frames {
        self.simd.run(
            #[inline(always)]
            || apply(function, &mut x.values),
        );
        x
    }

    fn rescale(&self, Affine { gain, bias }: &Affine, function: Function, x: &Frames) -> Frames {
        let mut out = Frames::new(&self.recycler, x.times(), x.bins, x.channels);
        self.simd.run(
            #[inline(always)]
            || {
                for (out, row) in
                    out.values.chunks_exact_mut(x.channels).zip(x.values.chunks_exact(x.channels))
                {
                    for (((out, value), gain), bias) in out.iter_mut().zip(row).zip(gain).zip(bias) {
                        *out = value.mul_add(*gain, *bias);
                    }
                    apply(function, out);
                }
            },
        );
        out
    }

    fn add(&self, mut x: Frames, other: &Frames) -> Frames {
        by_column(self.simd, &mut x.values, &other.values, |a, b| a + b);
        x
    }

    fn gate(&self, mut x: Frames, gate: &Frames) -> Frames {
        by_column(self.simd, &mut x.values, &gate.values, |a, b| a * b);
        x
    }

    fn concat(&self, first: &Frames, second: &Frames) -> Frames {
        let channels = first.channels + second.channels;
        let mut out = Frames::new(&self.recycler, first.times(), 1, channels);
        let rows = first.values.chunks(first.channels).zip(second.values.chunks(second.channels));
        for (out, (first, second)) in out.values.chunks_mut(channels).zip(rows) {
            out[..first.len()].copy_from_slice(first);
            out[first.len()..].copy_from_slice(second);
        }
        out
    }

    fn flatten(&self, x: Frames) -> Frames {
        Frames { bins: 1, channels: x.width(), values: x.values }
    }

    fn max_pool(&self, x: &Frames, count: usize) -> Frames {
        let mut out = Frames::new(&self.recycler, x.times() / count, 1, x.channels);
        for (out, rows) in out.values.chunks_mut(x.channels).zip(x.values.chunks(count * x.channels)) {
            out.fill(f32::MIN);
            rows.chunks(x.channels)
                .for_each(|row| by_column(self.simd, out, row, |a, b| if a > b { a } else { b }));
        }
        out
    }

    fn standardise(&self, mut x: Frames) -> Frames {
        let means = self.mean(&x).values;
        let share = 1.0 / x.times() as f32;
        let mut inverses = column_sums(self, &x, &means, |value, mean| share * (value - mean).powi(2)).values;
        inverses.iter_mut().for_each(|variance| *variance = 1.0 / (*variance + INSTANCE_NORM_EPSILON).sqrt());
        by_column(self.simd, &mut x.values, &means, |value, mean| value - mean);
        by_column(self.simd, &mut x.values, &inverses, |value, inverse| value * inverse);
        x
    }

    fn mean(&self, x: &Frames) -> Frames {
        let share = 1.0 / x.times() as f32;
        column_sums(self, x, &x.values, |value, _| share * value)
    }

    fn deviation(&self, x: &Frames) -> Frames {
        let share = 1.0 / (x.times() - 1) as f32;
        let mut out =
            column_sums(self, x, &self.mean(x).values, |value, mean| share * (value - mean).powi(2));
        out.values.iter_mut().for_each(|variance| *variance = variance.sqrt());
        out
    }

    fn recur(&self, filter: &PatchFilter<S>, gates: &Frames, is_reversed: bool) -> Frames {
        let times = gates.times();
        let width = gates.channels / 4;
        let mut out = Frames::new(&self.recycler, times, 1, width);
        let mut hidden = vec![0.0; width];
        let mut cell = vec![0.0; width];
        let mut pairs = vec![0; width / 2];
        let mut sums = vec![0.0; gates.channels];
        for time in (0..times).map(|step| if is_reversed { times - 1 - step } else { step }) {
            filter.apply_to_state(&hidden, &mut pairs, &mut sums);
            by_column(
                self.simd,
                &mut sums,
                &gates.values[time * gates.channels..][..gates.channels],
                |a, b| a + b,
            );
            lstm_cell(self.simd, &sums, &mut cell, &mut hidden);
            out.values[time * width..][..width].copy_from_slice(&hidden);
        }
        out
    }
}
