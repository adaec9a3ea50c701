//! The LSTM cell's state and its activations.

use multiversion::multiversion;

pub const STATE: usize = 128;

/// The gates before their activations: input, forget, candidate and output.
pub type Gates = [[f32; STATE]; 4];

pub struct State {
    pub hidden: [f32; STATE],
    cell: [f32; STATE],
}

impl State {
    pub const ZERO: Self = Self { hidden: [0.0; STATE], cell: [0.0; STATE] };
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub fn step(state: &mut State, gates: &Gates) {
    let [input, forget, candidate, output] = gates;
    for at in 0..STATE {
        state.cell[at] = sigmoid(forget[at]) * state.cell[at] + sigmoid(input[at]) * tanh(candidate[at]);
        state.hidden[at] = sigmoid(output[at]) * tanh(state.cell[at]);
    }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
fn tanh(x: f32) -> f32 {
    2.0 * sigmoid(2.0 * x) - 1.0
}

/// Unlike `f32::exp`, this can be vectorised. The result is constant beyond ±30, which keeps products of gates from
/// becoming subnormal.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding this rounds to an integer, and leaves that in the low bits with an exponent's bias.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32 + 127.0;
    let x = x.clamp(-30.0, 30.0);
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let rest = x - (rounded - ROUNDER) * std::f32::consts::LN_2;
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + coefficient;
    }
    series * f32::from_bits(rounded.to_bits() << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn activations_are_exact_within_rounding() {
        for x in (-50_000..50_000).map(|step| step as f32 / 997.0).chain([f32::MIN, f32::MAX]) {
            let exact = f64::from(x);
            assert!((f64::from(sigmoid(x)) - 1.0 / (1.0 + (-exact).exp())).abs() < 2e-7, "{x}");
            assert!((f64::from(tanh(x)) - exact.tanh()).abs() < 4e-7, "{x}");
        }
    }
}
