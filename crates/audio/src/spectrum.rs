//! The power spectra of two real signals from one complex transform. That takes half the time of two real transforms,
//! whose last step is not vectorised.

use multiversion::multiversion;
use rustfft::num_complex::Complex;

/// Makes a transform's input of the starts of two signals.
#[multiversion(targets("x86_64+avx2+fma"))]
pub fn window_pair(window: &[f32], first: &[f32], second: &[f32], out: &mut [Complex<f32>]) {
    for (((out, weight), first), second) in out.iter_mut().zip(window).zip(first).zip(second) {
        *out = Complex::new(first * weight, second * weight);
    }
}

/// Reads each signal's powers out of that transform, from the bin `start` on.
#[multiversion(targets("x86_64+avx2+fma"))]
pub fn split_powers(transform: &[Complex<f32>], start: usize, first: &mut [f32], second: &mut [f32]) {
    // A bin is paired with the one of the opposite frequency, and bin 0 with itself.
    let skipped = usize::from(start == 0);
    if start == 0 {
        first[0] = transform[0].re.powi(2);
        second[0] = transform[0].im.powi(2);
    }
    let from = start + skipped;
    let bins = transform[from..].iter().zip(transform[..=transform.len() - from].iter().rev());
    for ((first, second), (own, opposite)) in
        first[skipped..].iter_mut().zip(&mut second[skipped..]).zip(bins)
    {
        *first = 0.25 * (own + opposite.conj()).norm_sqr();
        *second = 0.25 * (own - opposite.conj()).norm_sqr();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_signal_gets_its_own_powers() {
        let tone = |bin: usize, size: f32| -> Vec<f32> {
            (0..16)
                .map(|at| size * (1.0 + ((bin * at) as f32 * std::f32::consts::TAU / 16.0 + 0.3).cos()))
                .collect()
        };
        let mut values = [Complex::default(); 16];
        window_pair(&[0.125; 16], &tone(3, 1.0), &tone(5, 2.0), &mut values);
        rustfft::FftPlanner::new().plan_fft_forward(16).process(&mut values);
        let powers = |start: usize| {
            let [mut first, mut second] = [[0.0; 6]; 2];
            split_powers(&values, start, &mut first, &mut second);
            [first, second].map(|powers| powers.map(f32::round))
        };
        assert_eq!(powers(0), [[4.0, 0.0, 0.0, 1.0, 0.0, 0.0], [16.0, 0.0, 0.0, 0.0, 0.0, 4.0]]);
        assert_eq!(powers(3), [[1.0, 0.0, 0.0, 0.0, 0.0, 0.0], [0.0, 0.0, 4.0, 0.0, 0.0, 0.0]]);
    }
}
