//! The triangular filters that Whisper and Parakeet were trained with: Slaney's mel scale, equal in area.
//! Checkpoints do not always carry them, and whisper.cpp files must.

const TOP_HZ: f64 = 8000.0;
/// The scale is linear up to here and logarithmic above.
const KNEE_HZ: f64 = 1000.0;
const KNEE_MEL: f64 = 15.0;

/// One row of `fft_bins` weights for each mel bin.
pub fn mel_filters(mels: usize, fft_bins: usize) -> Vec<f32> {
    let log_step = 6.4f64.ln() / 27.0;
    let top_mel = KNEE_MEL + (TOP_HZ / KNEE_HZ).ln() / log_step;
    let corner = |index: usize| match top_mel * index as f64 / (mels + 1) as f64 {
        mel if mel < KNEE_MEL => KNEE_HZ * mel / KNEE_MEL,
        mel => KNEE_HZ * ((mel - KNEE_MEL) * log_step).exp(),
    };
    let filter = |mel| {
        let low = corner(mel);
        let peak = corner(mel + 1);
        let high = corner(mel + 2);
        (0..fft_bins).map(move |bin| {
            let hz = TOP_HZ * bin as f64 / (fft_bins - 1) as f64;
            let height = ((hz - low) / (peak - low)).min((high - hz) / (high - peak));
            (height.max(0.0) * 2.0 / (high - low)) as f32
        })
    };
    (0..mels).flat_map(filter).collect()
}
