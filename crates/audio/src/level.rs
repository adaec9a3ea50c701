//! Measures of a signal's level.

/// Below the smallest step of 16-bit audio.
const SILENT: f32 = 1e-5;

/// The correlation of two runs of levels, by amplitude.
pub fn correlation(first: &[f32], second: &[f32]) -> f32 {
    let count = first.len().min(second.len());
    let [first, second] = [first, second].map(|levels| {
        let mean = levels[..count].iter().map(|level| level.sqrt()).sum::<f32>() / count as f32;
        levels[..count].iter().map(|level| level.sqrt() - mean).collect::<Vec<_>>()
    });
    let product = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    product(&first, &second)
        / (product(&first, &first).sqrt() * product(&second, &second).sqrt()).max(f32::MIN_POSITIVE)
}

pub fn quantile(mut values: Vec<f32>, share: f32) -> Option<f32> {
    let index = (values.len().checked_sub(1)? as f32 * share) as usize;
    Some(*values.select_nth_unstable_by(index, f32::total_cmp).1)
}

/// Half the range of the samples, which a constant offset does not change.
pub fn amplitude(samples: &[f32]) -> f32 {
    // In separate lanes, which the compiler can keep in vectors.
    let mut lows = [f32::MAX; 16];
    let mut highs = [f32::MIN; 16];
    let (whole, rest) = samples.as_chunks::<16>();
    let mut add = |samples: &[f32]| {
        for ((low, high), sample) in lows.iter_mut().zip(&mut highs).zip(samples) {
            *low = if sample < low { *sample } else { *low };
            *high = if sample > high { *sample } else { *high };
        }
    };
    whole.iter().for_each(|samples| add(samples));
    add(rest);
    let low = lows.into_iter().fold(f32::MAX, f32::min);
    let high = highs.into_iter().fold(f32::MIN, f32::max);
    (high - low).max(0.0) / 2.0
}

pub fn is_silent(samples: &[f32]) -> bool {
    samples.iter().all(|sample| sample.abs() <= SILENT)
}

/// Brings audio whose speech peaks at `loudness` to an ordinary level, as models were trained on.
pub fn normalise(samples: &mut [f32], loudness: f32) {
    if !(0.03..=1.5).contains(&loudness) && loudness != 0.0 {
        let middle = (samples.iter().copied().map(f64::from).sum::<f64>() / samples.len() as f64) as f32;
        samples.iter_mut().for_each(|sample| *sample = (*sample - middle) * 0.2 / loudness);
    }
    samples.iter_mut().for_each(|sample| *sample = sample.clamp(-1.0, 1.0));
}
