//! Checks that a device computes what the CPU does. Numbers are compared and not text, so a close call cannot fail
//! the check.

use std::sync::Arc;

use anyhow::Result;
use whisperq_model::{Fault, FeatureExtractor};

use super::engine::Parakeet;
use super::model::Model;
use super::network::weights::Product;
use crate::common::{Settings, Verdict};

/// GPUs have other kernels for each of these numbers of rows.
const ROWS: [usize; 4] = [1, 4, 19, 40];
/// Rounding changes the results by a hundredth of their size. A fault in the graph changes most of it.
const TOLERANCE: f32 = 0.15;

pub fn compare_with_cpu(model: Arc<Model>, speech: &[f32], settings: &Settings) -> Result<Verdict> {
    let load = |settings: &Settings| Parakeet::load(model.clone(), settings.open_device()?, settings);
    let expected = results(&mut load(&settings.cpu_reference())?, speech)?;
    Ok(compare(&expected, &results(&mut load(settings)?, speech)?))
}

/// The outputs to compare, each with its name. The two windows differ in length, so one of them is padded.
pub(super) fn results(engine: &mut Parakeet, speech: &[f32]) -> Result<Vec<(String, Vec<f32>)>, Fault> {
    let windows = [&speech[..speech.len() / 4], &speech[speech.len() * 5 / 6..]];
    let encoded = engine.backend.encode(&windows.map(|samples| engine.mel.spectrogram(samples).into()))?;
    let mut results: Vec<_> =
        encoded.into_iter().map(|frames| ("the encoder's output".to_owned(), frames)).collect();

    let mut random = fastrand::Rng::with_seed(0);
    for count in ROWS {
        for product in [Product::Gates(0), Product::Logits] {
            let [inputs, _] = product.sizes(&engine.model.config);
            let rows: Vec<f32> = (0..count * inputs).map(|_| random.f32()).collect();
            results.push((format!("a product of {count} rows"), engine.backend.multiply(product, &rows)?));
        }
    }
    Ok(results)
}

pub(super) fn compare(expected: &[(String, Vec<f32>)], found: &[(String, Vec<f32>)]) -> Verdict {
    for ((name, expected), (_, found)) in expected.iter().zip(found) {
        let distance: f32 = expected.iter().zip(found).map(|(a, b)| (a - b).abs()).sum();
        let share = distance / expected.iter().map(|value| value.abs()).sum::<f32>();
        if share.is_nan() || share > TOLERANCE {
            return Err(format!("{name} differs from the CPU's by {:.0}%", 100.0 * share));
        }
    }
    Ok(())
}
