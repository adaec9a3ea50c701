//! Every kernel against plain f64 arithmetic, on each instruction set that this processor has and on
//! `Emulated`, which has the vector and tile sizes of AVX-512 with VNNI on any processor.

use std::io::Write;

use bytemuck::{Zeroable, cast};
use half::f16;

use super::simd::Proof;
use super::simd::{Bytes, Tile};
use super::*;
use crate::ops::Activation;

#[derive(Clone, Copy)]
struct Emulated;

macro_rules! by_lane {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty = |$lane:ident| $body:expr;)*) => {$(
        fn $name(self, $($argument: $type),*) -> $output {
            std::array::from_fn(|$lane| $body)
        }
    )*};
}

type F = [f32; 16];
type I = [i32; 16];

fn dot<A: Copy + Into<i32>, B: Copy + Into<i32>, const N: usize>(a: [A; N], b: [B; N]) -> i32 {
    (0..N).map(|at| a[at].into() * b[at].into()).sum()
}

impl Proof for Emulated {
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

impl Simd for Emulated {
    const NAME: &'static str = "emulated";
    const LANES: usize = 16;
    const VECTORS: usize = 4;
    const ROWS: usize = 6;
    type F = F;
    type I = I;

    by_lane! {
        fn splat(value: f32) -> F = |_i| value;
        fn add(a: F, b: F) -> F = |i| a[i] + b[i];
        fn sub(a: F, b: F) -> F = |i| a[i] - b[i];
        fn mul(a: F, b: F) -> F = |i| a[i] * b[i];
        fn div(a: F, b: F) -> F = |i| a[i] / b[i];
        fn mul_add(a: F, b: F, c: F) -> F = |i| a[i] * b[i] + c[i];
        fn max(a: F, b: F) -> F = |i| if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: F, b: F) -> F = |i| if a[i] < b[i] { a[i] } else { b[i] };
        fn load_halves(from: &[f16]) -> F = |i| from[i].to_f32();
        fn to_float(a: I) -> F = |i| a[i] as f32;
        fn round(a: F) -> I = |i| a[i].round_ties_even() as i32;
        fn splat_int(value: u32) -> I = |_i| value as i32;
        fn add_int(a: I, b: I) -> I = |i| a[i].wrapping_add(b[i]);
        fn shift_left(a: I, bits: u32) -> I = |i| a[i] << bits;
        fn load_byte_pairs(from: &[u16]) -> I = |i| cast(cast::<_, [i8; 2]>(from[i]).map(i16::from));
        fn narrow(vectors: [I; 4]) -> I = |i| cast([0, 1, 2, 3].map(|at| vectors.as_flattened()[4 * i + at] as u8));
        fn dot_pairs(sum: I, word: u32, b: I) -> I = |i| sum[i].wrapping_add(dot::<i16, i16, 2>(cast(word), cast(b[i])));
    }

    fn dot_bytes<const R: usize>(self, sums: &mut Tile<Self>, inputs: [&[u32]; R], weights: &[u32]) {
        for (sums, inputs) in sums.iter_mut().zip(inputs) {
            for (sum, weights) in sums.as_flattened_mut().iter_mut().zip(weights) {
                *sum += dot::<u8, i8, 4>(cast(inputs[0]), cast(*weights));
            }
        }
    }
}

/// Writes past the test harness, which would hide the line.
fn skipped<S: Simd>(check: &str) {
    writeln!(std::io::stderr(), "skipped: {check} on {}, which this processor lacks", S::NAME).unwrap();
}

macro_rules! on_each_instruction_set {
    ($($check:ident),*) => {$(
        mod $check {
            use super::*;

            #[test]
            fn matches_the_reference() {
                super::$check(Emulated);
                #[cfg(target_arch = "x86_64")]
                {
                    arch::Avx2::detect().map(super::$check).expect("x86-64 builds need AVX2");
                    if_present!($check: AvxVnni, Avx512, Avx512Vnni);
                }
                #[cfg(target_arch = "aarch64")]
                if_present!($check: Dotprod, I8mm);
            }
        }
    )*};
}

macro_rules! if_present {
    ($check:ident: $($set:ident),*) => {{$(
        arch::$set::detect().map_or_else(|| skipped::<arch::$set>(stringify!($check)), super::$check);
    )*}};
}

on_each_instruction_set!(
    linear,
    long_rows,
    extreme_products,
    aligned_products,
    not_a_number,
    lstm,
    norm,
    logits,
    cross_attention,
    text_attention,
    relative_attention,
    conformer_convolution,
    subsampling
);

fn noise(seed: usize, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..count).map(|_| (0..4).map(|_| random.f32() - 0.5).sum::<f32>() * 1.7).collect()
}

fn quantise<S: Simd>(simd: S, values: &[f32]) -> Vec<Block> {
    values.as_chunks().0.iter().map(|values| Block::quantise(simd, values)).collect()
}

/// As `assert_near`. Bounded bytes have steps of up to a 176th of the block's norm, and may be off by half of that too.
#[track_caller]
fn assert_blocks_near<S: Simd>(blocks: &[Block], expected: &[f64], share: f64) {
    assert_eq!(blocks.len() * BLOCK, expected.len());
    let peak = expected.iter().fold(0.0, |peak, value| value.abs().max(peak));
    for (block, expected) in blocks.iter().zip(expected.chunks(BLOCK)) {
        let norm = expected.iter().map(|value| value * value).sum::<f64>().sqrt();
        let allowed = share * peak + if S::BYTES == Bytes::Bounded { norm / 176.0 / 2.0 } else { 0.0 };
        for (byte, expected) in cast::<_, [u8; BLOCK]>(block.bytes).into_iter().zip(expected) {
            let level = if S::BYTES == Bytes::Signed { f32::from(byte as i8) } else { f32::from(byte) };
            let found = f64::from(block.base + block.step * level);
            assert!((found - expected).abs() <= allowed, "{}: {found} is not {expected}", S::NAME);
        }
    }
}

/// No value may be off by more than `share` of the largest.
#[track_caller]
fn assert_near<S: Simd>(found: &[f32], expected: &[f64], share: f64) {
    assert_eq!(found.len(), expected.len());
    let allowed = share * expected.iter().fold(0.0, |peak, value| value.abs().max(peak));
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (f64::from(*found) - expected).abs() <= allowed,
            "{}: {found} is not {expected} at {at}",
            S::NAME
        );
    }
}

fn product(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum()
}

fn pack<S: Simd>(simd: S, weights: &[f32], inputs: usize, bias: Option<&[f32]>) -> Packed<S> {
    let read = |output: usize, row: &mut [f32]| row.copy_from_slice(&weights[output * inputs..][..inputs]);
    Packed::new(simd, weights.len() / inputs, inputs, read, bias)
}

fn linear<S: Simd>(simd: S) {
    let inputs = 256;
    let outputs = 256;
    let weights: Vec<f32> = noise(1, inputs * outputs).iter().map(|weight| weight / 8.0).collect();
    let bias = noise(2, outputs);
    let packed = pack(simd, &weights, inputs, Some(&bias));
    let gelu = |x: &f64| 0.5 * x * (1.0 + (0.797_884_56 * (x + 0.044_715 * x.powi(3))).tanh());
    // On such noise, bounded bytes round about a tenth more coarsely.
    let share = if S::BYTES == Bytes::Bounded { 0.023 } else { 0.02 };
    let mut first_rows = Vec::new();
    for rows in [1, 2, 3, 4, 5, 6, 53, 101] {
        let x = noise(3, rows * inputs);
        let input = quantise(simd, &x);
        let exact: Vec<f64> = x
            .chunks(inputs)
            .flat_map(|x| {
                weights.chunks(inputs).zip(&bias).map(|(row, bias)| product(x, row) + f64::from(*bias))
            })
            .collect();
        let mut out = vec![9.0; rows * outputs];
        packed.multiply(&input, Output::Store(&mut out));
        assert_near::<S>(&out, &exact, share);
        first_rows.push(out[..outputs].to_vec());
        packed.multiply(&input, Output::Add(&mut out));
        assert_near::<S>(&out, &exact.iter().map(|x| 2.0 * x).collect::<Vec<_>>(), share);
        out.fill(1.0);
        packed.multiply(&input, Output::AddGelu(&mut out));
        assert_near::<S>(&out, &exact.iter().map(|x| 1.0 + gelu(x)).collect::<Vec<_>>(), share);
        let mut blocks = vec![Block::zeroed(); rows * outputs / BLOCK];
        packed.multiply(&input, Output::Quantise(&mut blocks, Activation::Gelu));
        assert_blocks_near::<S>(&blocks, &exact.iter().map(gelu).collect::<Vec<_>>(), share);
        packed.multiply(&input, Output::Quantise(&mut blocks, Activation::Silu));
        assert_blocks_near::<S>(&blocks, &exact.iter().map(|x| x * logistic(*x)).collect::<Vec<_>>(), share);
        packed.multiply(&input, Output::Quantise(&mut blocks, Activation::Relu));
        assert_blocks_near::<S>(&blocks, &exact.iter().map(|x| x.max(0.0)).collect::<Vec<_>>(), share);
    }
    assert!(first_rows.iter().all(|row| *row == first_rows[0]), "a row depends on its batch");
}

/// Full-scale inputs against weights of one sign, in a matrix that needs padding both ways.
fn extreme_products<S: Simd>(simd: S) {
    let inputs = 100;
    let outputs = 70;
    let weights: Vec<f32> =
        (0..inputs * outputs).map(|at| if at / inputs % 2 == 0 { 1.0 } else { -1.0 }).collect();
    let mut x = [1.0; BLOCK];
    x[0] = 0.0;
    let packed = pack(simd, &weights, inputs, None);
    let mut out = vec![9.0; packed.outputs()];
    packed.multiply(&quantise(simd, &x), Output::Store(&mut out));
    assert_near::<S>(
        &out[..outputs],
        &weights.chunks(inputs).map(|row| product(&x, row)).collect::<Vec<_>>(),
        0.01,
    );
}

/// Rows of several slabs, whose sums meet in the output.
fn long_rows<S: Simd>(simd: S) {
    let inputs = 9 * BLOCK;
    let weights = noise(1, inputs * 64);
    let x = noise(2, 25 * inputs);
    let mut out = vec![9.0; 25 * 64];
    pack(simd, &weights, inputs, Some(&[30.0; 64])).multiply(&quantise(simd, &x), Output::Store(&mut out));
    let exact = x.chunks(inputs).flat_map(|x| weights.chunks(inputs).map(|row| product(x, row) + 30.0));
    assert_near::<S>(&out, &exact.collect::<Vec<_>>(), 0.02);
}

/// Each row of inputs times itself and its negative, which gives the largest sums that 16 bits must hold.
fn aligned_products<S: Simd>(simd: S) {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut x = noise(seed as usize, BLOCK);
        // From two values that stand out to none, and in turn of any size or all of one.
        let kept = [2, 4, 16, 64, BLOCK][seed as usize % 5];
        x[kept..].fill(0.0);
        x.iter_mut().filter(|_| seed % 2 == 0).take(kept).for_each(|value| *value = value.signum());
        if seed >= 20 {
            random.shuffle(&mut x);
        }
        let weights: Vec<f32> = x.iter().copied().chain(x.iter().map(|value| -value)).collect();
        let mut out = [9.0; 64];
        pack(simd, &weights, BLOCK, None).multiply(&quantise(simd, &x), Output::Store(&mut out));
        assert_near::<S>(&out[..2], &[product(&x, &x), -product(&x, &x)], 0.05);
    }
}

/// The engines look for NaN only in their output.
fn not_a_number<S: Simd>(simd: S) {
    let mut out = [0.0; 64];
    pack(simd, &noise(1, BLOCK), BLOCK, None)
        .multiply(&quantise(simd, &[f32::NAN; BLOCK]), Output::Store(&mut out));
    assert!(out[0].is_nan(), "{}", S::NAME);
}

fn lstm<S: Simd>(simd: S) {
    let gates: Vec<f32> = noise(1, 4 * BLOCK).iter().map(|gate| 4.0 * gate).collect();
    let mut cell = noise(2, BLOCK);
    let gate = |gate: usize, at: usize| f64::from(gates[gate * BLOCK + at]);
    let next =
        |at: usize| logistic(gate(1, at)) * f64::from(cell[at]) + logistic(gate(0, at)) * gate(2, at).tanh();
    let exact: Vec<f64> = (0..BLOCK).map(next).collect();
    let mut hidden = [0.0; BLOCK];
    lstm_cell(simd, &gates, &mut cell, &mut hidden);
    assert_near::<S>(&cell, &exact, 1e-4);
    assert_near::<S>(
        &hidden,
        &(0..BLOCK).map(|at| logistic(gate(3, at)) * exact[at].tanh()).collect::<Vec<_>>(),
        1e-4,
    );
}

fn norm<S: Simd>(simd: S) {
    let x: Vec<f32> = noise(1, 384).iter().map(|x| 30.0 + 5.0 * x).collect();
    let norm = Norm { gain: noise(2, 384), bias: noise(3, 384) };
    let mean = product(&x, &[1.0; 384]) / 384.0;
    let deviation = (product(&x, &x) / 384.0 - mean * mean).sqrt();
    let exact = (0..384).map(|at| {
        (f64::from(x[at]) - mean) / deviation * f64::from(norm.gain[at]) + f64::from(norm.bias[at])
    });
    let mut out = [Block::zeroed(); 3];
    norm.apply(simd, &x, &mut out);
    assert_blocks_near::<S>(&out, &exact.collect::<Vec<_>>(), 0.005);
}

fn logits<S: Simd>(simd: S) {
    for best in [200, 517, 1002] {
        let mut logits: Vec<f32> = noise(best, 1003).iter().map(|logit| 3.0 * logit).collect();
        logits[..150].fill(f32::NEG_INFINITY);
        logits[best] = 11.0;
        let (found, total) = best_and_total(simd, &logits);
        assert_eq!(found, best);
        assert_eq!(
            near_best(simd, &logits, 5.0),
            (0..1003).filter(|at| logits[*at] > 6.0).collect::<Vec<_>>()
        );
        assert_near::<S>(
            &[total],
            &[logits.iter().map(|logit| f64::from(*logit).exp()).sum::<f64>().ln()],
            1e-5,
        );
    }
}

/// Rows of `keys_values` are a key and then a value.
fn attend(query: &[f32], keys_values: &[f32], bias: &[f32]) -> Vec<f64> {
    let rows = || keys_values.chunks(2 * HEAD).zip(bias);
    let weights: Vec<f64> =
        rows().map(|(row, bias)| (product(query, row) / 8.0 + f64::from(*bias)).exp()).collect();
    let mix = |at: usize| {
        rows().zip(&weights).map(|((row, _), weight)| weight * f64::from(row[HEAD + at])).sum::<f64>()
    };
    (0..HEAD).map(|at| mix(at) / weights.iter().sum::<f64>()).collect()
}

fn cross_attention<S: Simd>(simd: S) {
    fn check<S: Simd, P: Pair>(simd: S, queries: &[f32], rows: &[f32], bias: &[f32], share: f64) {
        let memory = Buffer::zeroed(Head::<S, P>::size(bias.len()));
        let head = Head::<S, P>::pack(simd, rows, &rows[HEAD..], 2 * HEAD, bias.len(), memory);
        let mut out = vec![0.0; queries.len() / HEAD * BLOCK];
        head.attend(queries, HEAD, queries.len() / HEAD, &padded_bias::<S>(bias), &mut out);
        for (query, out) in queries.chunks(HEAD).zip(out.chunks(BLOCK)) {
            assert_near::<S>(&out[..HEAD], &attend(query, rows, bias), share);
        }
    }
    for (queries, keys) in [(1, 1), (2, 155), (3, 64), (4, 577), (11, 1500)] {
        let queries: Vec<f32> = noise(1, queries * HEAD).iter().map(|query| 3.0 * query).collect();
        let rows = noise(2, keys * 2 * HEAD);
        let bias = noise(3, keys);
        check::<S, Wide>(simd, &queries, &rows, &bias, 0.015);
        check::<S, Narrow>(simd, &queries, &rows, &bias, 0.06);
    }
    // The heaviest weights on the largest values, which is where a sum would overflow.
    let mut rows = vec![1.0; 1500 * 2 * HEAD];
    rows[HEAD..2 * HEAD].fill(-1.0);
    check::<S, Wide>(simd, &[1.0; HEAD], &rows, &[0.0; 1500], 0.001);
}

fn text_attention<S: Simd>(simd: S) {
    for count in [1, 16, 37] {
        let query = noise(1, HEAD);
        let rows = noise(2, count * 2 * HEAD);
        let halves: Vec<f16> = rows.iter().copied().map(f16::from_f32).collect();
        let mut out = [0.0; HEAD];
        attend_to_text(simd, &query, &halves, &halves[HEAD..], 2 * HEAD, count, &mut out);
        assert_near::<S>(&out, &attend(&query, &rows, &vec![0.0; count]), 0.003);
    }
}

fn logistic(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn relative_attention<S: Simd>(simd: S) {
    const MIDDLE: usize = 383;
    let table = noise(1, (2 * MIDDLE + 1) * BLOCK);
    let shift = noise(2, BLOCK);
    let positions = Positions::<S, BLOCK>::pack(simd, &table, BLOCK, 2 * MIDDLE + 1, &shift);
    for count in [1, 7, 64, 65, 384] {
        // A row is a query, a key and a value.
        let rows = noise(count, count * 3 * BLOCK);
        let part = |row: usize, part: usize| &rows[(3 * row + part) * BLOCK..][..BLOCK];
        let memory = Buffer::zeroed(Head::<S, Wide, BLOCK>::size(count));
        let head =
            Head::<S, Wide, BLOCK>::pack(simd, &rows[BLOCK..], &rows[2 * BLOCK..], 3 * BLOCK, count, memory);
        let mut out = vec![0.0; count * BLOCK];
        head.attend_from(
            Some(&positions),
            &rows,
            3 * BLOCK,
            count,
            &padded_bias::<S>(&vec![0.0; count]),
            &mut out,
        );
        for query in [0, count / 2, count - 1] {
            let weight = |key: usize| {
                let position = &table[(MIDDLE + key - query) * BLOCK..][..BLOCK];
                let score = product(part(query, 0), part(key, 1))
                    + product(part(query, 0), position)
                    + product(&shift, position);
                (score / (BLOCK as f64).sqrt()).exp()
            };
            let weights: Vec<f64> = (0..count).map(weight).collect();
            let mix = |at: usize| {
                let mixed: f64 = (0..count).map(|key| weights[key] * f64::from(part(key, 2)[at])).sum();
                mixed / weights.iter().sum::<f64>()
            };
            assert_near::<S>(&out[query * BLOCK..][..BLOCK], &(0..BLOCK).map(mix).collect::<Vec<_>>(), 0.015);
        }
    }
}

fn conformer_convolution<S: Simd>(simd: S) {
    let weights = noise(1, 10 * BLOCK);
    for count in [1, 3, 20] {
        let frames = noise(count, count * 2 * BLOCK);
        let mut out = vec![Block::zeroed(); count];
        let filter = Filter { rows: &weights, stride: BLOCK, taps: 9 };
        gated_convolution(simd, &frames, 2 * BLOCK, count, filter, |frame, block| out[frame] = block);
        let exact = |index: usize| {
            let frame = index / BLOCK;
            let channel = index % BLOCK;
            let term = |tap: usize| {
                let frame = &frames.get((frame + tap).checked_sub(4)? * 2 * BLOCK + channel..)?;
                let gate = logistic(f64::from(*frame.get(BLOCK)?));
                Some(f64::from(frame[0] * weights[tap * BLOCK + channel]) * gate)
            };
            let sum = (0..9).filter_map(term).sum::<f64>() + f64::from(weights[9 * BLOCK + channel]);
            sum * logistic(sum)
        };
        assert_blocks_near::<S>(&out, &(0..count * BLOCK).map(exact).collect::<Vec<_>>(), 0.005);
    }
}

/// The first row of the output, for which the row above lies outside.
fn subsampling<S: Simd>(simd: S) {
    let weights = noise(1, 10 * BLOCK);
    let filter = Filter { rows: &weights, stride: BLOCK, taps: 9 };
    for columns in [5, 6] {
        let exact = |pixel: &dyn Fn(usize, usize) -> f32| -> Vec<f64> {
            let value = |index: usize| {
                let term = |tap: usize| {
                    let column = (2 * (index / BLOCK) + tap % 3).checked_sub(1).filter(|at| *at < columns)?;
                    let value = pixel((tap / 3 - 1) * columns + column, index % BLOCK);
                    Some(f64::from(value * weights[tap * BLOCK + index % BLOCK]))
                };
                (3..9).filter_map(term).sum::<f64>() + f64::from(weights[9 * BLOCK + index % BLOCK])
            };
            (0..3 * BLOCK).map(value).collect()
        };
        let pixels = noise(2, 2 * columns * BLOCK);
        let image =
            Image { rows: [None, Some(&pixels), Some(&pixels[columns * BLOCK..])], columns, stride: BLOCK };
        let mut values = [[0.0; BLOCK]; 3];
        stem_row(simd, image, filter, &mut values);
        assert_near::<S>(values.as_flattened(), &exact(&|pixel, _| pixels[pixel * BLOCK]), 1e-5);
        let mut blocks = [Block::zeroed(); 3];
        downsample(simd, image, filter, blocks.iter_mut());
        let rectified = exact(&|pixel, channel| pixels[pixel * BLOCK + channel].max(0.0));
        assert_blocks_near::<S>(&blocks, &rectified, 0.005);
    }
}
