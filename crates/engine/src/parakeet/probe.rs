//! Checks that a device computes what the CPU does. Numbers are compared and not text, so a close call cannot fail
//! the check.

use std::sync::Arc;

use anyhow::Result;
use whisperq_model::{Fault, FeatureExtractor, TokenId};

use super::engine::Parakeet;
use super::model::Model;
use super::model::vocab::Scripts;
use super::network::{Encoded, Feed, Transition, ZERO_STATE, first_state};
use crate::common::{Settings, Verdict};

/// A GPU rounds these up to 16, 32 and 48 rows, and has other kernels for the first than for the rest.
const ROWS: [usize; 3] = [1, 19, 40];
/// Each state is reached from the one before, so a fault in keeping them shows in the later steps.
const STEPS: usize = 3;
/// Rounding changes the results by a hundredth of their size. A fault in the graph changes most of it.
const TOLERANCE: f32 = 0.15;

pub fn compare_with_cpu(model: Arc<Model>, speech: &[f32], settings: &Settings) -> Result<Verdict> {
    let load = |settings: &Settings| Parakeet::load(model.clone(), settings.open_device()?, settings);
    let expected = results(&mut load(&settings.cpu_reference())?, speech)?;
    Ok(compare(&expected, &results(&mut load(settings)?, speech)?))
}

/// The outputs to compare, each with its name. The two windows differ in length, so one of them is padded.
pub(super) fn results(engine: &mut Parakeet, speech: &[f32]) -> Result<Vec<(String, Vec<f32>)>, Fault> {
    let windows = [(0, &speech[..speech.len() / 4]), (1, &speech[speech.len() * 5 / 6..])];
    let encoded = engine
        .backend
        .encode(&windows.map(|(slot, samples)| (slot, engine.mel.spectrogram(samples).into())))?;
    let frames = |window: &Encoded| ("the encoder's output".to_owned(), engine.backend.frames(*window));
    let mut results: Vec<_> = encoded.iter().map(frames).collect();

    let mut probabilities = Vec::new();
    let mut durations = Vec::new();
    for count in ROWS {
        engine.backend.begin_decode();
        for step in 0..STEPS {
            let feeds: Vec<Feed> =
                (0..count).map(|row| feed(&engine.model, encoded[row % 2], row, step)).collect();
            let mut centred = Vec::new();
            for scores in engine.backend.step(&feeds)? {
                let mean = scores.logprobs.iter().sum::<f32>() / scores.logprobs.len() as f32;
                centred.extend(scores.logprobs.iter().map(|logprob| logprob - mean));
                probabilities.push(scores.logprob.exp());
                durations.push(scores.duration as f32 + 1.0);
            }
            results.push((format!("the scores of a step of {count} rows"), centred));
        }
    }
    // The tolerance covers a few close calls among the durations.
    results.extend([
        ("the best tokens' probability".into(), probabilities),
        ("the choice of durations".into(), durations),
    ]);
    Ok(results)
}

/// A window's rows share their states, and differ in their frames.
fn feed(model: &Model, window: Encoded, row: usize, step: usize) -> Feed {
    let after = first_state(window.slot) + step;
    let before = if step == 0 { ZERO_STATE } else { after - 1 };
    let token = (after * 997 % model.config.vocab_size) as TokenId;
    Feed {
        slot: window.slot,
        frame: (row + step) % window.frames,
        transition: Transition { before, token, after },
        is_new: row < 2,
        suppressed: Scripts::default(),
        has_keywords: true,
    }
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
