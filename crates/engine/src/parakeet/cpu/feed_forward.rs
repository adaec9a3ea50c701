//! Packs a feed-forward module without its dead units.
//!
//! The norm before the module has a large bias, which gives each hidden unit a resting level. A ninth of the released
//! model's units rest so far below zero that SiLU hardly ever gives anything for them. They are found from the
//! weights alone.

use rayon::prelude::*;

use crate::ops::cpu::kernels::{BLOCK, Norm, Packed, Simd};
use crate::ops::tensor::dot;
use crate::ops::{Affine, Matrix, Sublayer};

/// A unit is dead if this many deviations above its resting level still leave it under `SILENT`, where SiLU gives -0.07.
/// With the released model, leaving those out changes a module's output by a hundredth of what rounding to 8 bits does.
const DEVIATIONS: f32 = 4.0;
const SILENT: f32 = -4.0;

#[derive(Clone, Copy)]
struct Unit {
    index: usize,
    /// The unit's input where the normalised row is zero.
    rest: f32,
    /// That input's standard deviation, over rows of independent values.
    deviation: f32,
}

impl Unit {
    fn reach(&self) -> f32 {
        self.rest + DEVIATIONS * self.deviation
    }
}

/// The norm's bias moves into the first product's, which halves that product's rounding error.
pub fn pack<S: Simd>(simd: S, norm: &Affine, into: &Matrix, out: &Matrix) -> Sublayer<Packed<S>, Norm> {
    let units = live_units(measure(norm, into));
    let rests: Vec<f32> = units.iter().map(|unit| unit.rest).collect();
    let read_unit = |unit: usize, row: &mut [f32]| into.read_row(units[unit].index, row);
    let read_output = |output: usize, row: &mut [f32]| {
        let mut all = vec![0.0; out.inputs()];
        out.read_row(output, &mut all);
        row.iter_mut().zip(&units).for_each(|(weight, unit)| *weight = all[unit.index]);
    };
    Sublayer {
        norm: Norm { gain: norm.gain.clone(), bias: vec![0.0; norm.bias.len()] },
        into: Packed::new(simd, units.len(), into.inputs(), read_unit, Some(&rests)),
        out: Packed::new(simd, out.outputs(), units.len(), read_output, out.bias.as_deref()),
    }
}

fn measure(norm: &Affine, into: &Matrix) -> Vec<Unit> {
    let unit = |row: &mut Vec<f32>, index: usize| {
        into.read_row(index, row);
        let rest = dot(row, &norm.bias) + into.bias.as_ref().map_or(0.0, |bias| bias[index]);
        row.iter_mut().zip(&norm.gain).for_each(|(weight, gain)| *weight *= gain);
        Unit { index, rest, deviation: dot(row, row).sqrt() }
    };
    (0..into.outputs()).into_par_iter().map_init(|| vec![0.0; into.inputs()], unit).collect()
}

/// Whole blocks of units, filled up with the least dead. They are in the order of their resting levels, because units that
/// are alike lose less by sharing a block's scale.
fn live_units(mut units: Vec<Unit>) -> Vec<Unit> {
    let dead = units.iter().filter(|unit| unit.reach() < SILENT).count();
    units.sort_by(|a, b| b.reach().total_cmp(&a.reach()));
    units.truncate((units.len() - dead).max(1).next_multiple_of(BLOCK));
    units.sort_by(|a, b| a.rest.total_cmp(&b.rest));
    units
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ggml::Type;
    use crate::ops::cpu::Cpu;
    use crate::ops::cpu::kernels::{InstructionSet, Kernels, WithSimd};
    use crate::ops::{Activation, Role, Tensor};

    fn matrix(weights: &[f32], rows: usize) -> Matrix<'_> {
        let tensor = Tensor {
            kind: Type::F32,
            rows,
            columns: weights.len() / rows,
            bytes: bytemuck::cast_slice(weights),
        };
        Matrix { parts: vec![tensor], bias: None, norm: None, role: Role::Other }
    }

    struct HalfDead;

    impl WithSimd for HalfDead {
        type Output = ();

        fn with_simd<S: Simd>(self, simd: S) {
            let mut random = fastrand::Rng::with_seed(0);
            let mut noise =
                |count: usize| (0..count).map(|_| (random.f32() - 0.5) / 4.0).collect::<Vec<f32>>();
            let [mut into, out, x] = [2 * BLOCK * BLOCK, 2 * BLOCK * BLOCK, BLOCK].map(&mut noise);
            into.chunks_mut(BLOCK).step_by(2).flatten().for_each(|weight| *weight -= 0.05);
            let norm = Affine { gain: vec![1.0; BLOCK], bias: vec![3.0; BLOCK] };
            let packed = pack(simd, &norm, &matrix(&into, 2 * BLOCK), &matrix(&out, BLOCK));
            assert_eq!(packed.into.outputs(), BLOCK);

            let normalised = Norm { gain: norm.gain, bias: norm.bias }.exact(&x);
            let hidden: Vec<f32> =
                into.chunks(BLOCK).map(|row| dot(row, &normalised)).map(|x| x / (1.0 + (-x).exp())).collect();
            let ops = Cpu::new(simd);
            let mut rows = ops.table(1, BLOCK);
            rows.data.copy_from_slice(&x);
            let found = packed.feed_forward(&ops, rows, Activation::Silu);
            for ((found, x), row) in found.row(0).iter().zip(&x).zip(out.chunks(2 * BLOCK)) {
                assert!(
                    (found - x - dot(row, &hidden)).abs() < 0.15,
                    "{} is not {}",
                    found - x,
                    dot(row, &hidden)
                );
            }
        }
    }

    #[test]
    fn a_module_gives_the_same_without_its_dead_units() {
        InstructionSet::choose(Kernels::Auto).into_iter().for_each(|kernels| kernels.dispatch(HalfDead));
    }

    #[test]
    fn only_whole_blocks_of_units_that_cannot_wake_are_left_out() {
        // In turn: ordinary units, dead ones, and ones that rest as low but can reach far.
        let kinds = [(-1.0, 1.0), (-15.0, 1.5), (-15.0, 3.0)];
        let unit = |index: usize| Unit { index, rest: kinds[index % 3].0, deviation: kinds[index % 3].1 };
        let kept = |count: usize| {
            let units = live_units((0..count).map(unit).collect());
            [0, 1, 2].map(|kind| units.iter().filter(|unit| unit.index % 3 == kind).count())
        };
        assert_eq!(kept(3 * BLOCK), [BLOCK, 0, BLOCK]);
        assert_eq!(kept(4 * BLOCK), [171, 43, 170]);
    }
}
