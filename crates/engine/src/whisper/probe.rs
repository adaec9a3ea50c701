//! Checks that a device computes what the CPU does. Both get the same tokens and their scores are
//! compared, so the check holds for any language and vocabulary, and a close call cannot fail it.

use std::sync::Arc;

use anyhow::Result;
use whisperq_model::{Fault, TokenId, Window};

use super::engine::Batched;
use super::model::Model;
use super::network::features::Folding;
use super::network::{Feed, Prefill, Scores, Slot};
use super::rules::log_sum_exp;
use crate::common::{Settings, Verdict};

/// Enough rows for a GPU's many-row kernels, which start above 16 rows in each half of a product.
const ROWS: usize = 34;
/// The most rows in each step. GPUs have other kernels for each of these sizes, and replay a graph
/// from its third run on.
const STEPS: [usize; 10] = [ROWS, ROWS, ROWS, ROWS, 20, 20, 4, 4, 1, 1];
/// Rounding moves a few hundredths of the probability, or of the alignment heads' scores. A fault in
/// the graph moves most of it.
const TOLERANCE: f32 = 0.25;
/// The alignment heads' scores are compared for this many positions.
const SCORED_POSITIONS: usize = 32;

/// The CPU's greedy decode of a clip.
struct Reference {
    window: Window,
    tokens: Vec<TokenId>,
    probabilities: Vec<Vec<f32>>,
    head_scores: Vec<f32>,
}

pub fn compare_with_cpu(model: Arc<Model>, speech: &[f32], settings: &Settings) -> Result<Verdict> {
    let load = |settings: &Settings| Batched::load(model.clone(), settings.open_device()?, settings);
    let references =
        references(&mut load(&Settings { max_size: Some(1), ..settings.cpu_reference() })?, speech)?;
    Ok(compare(&mut load(settings)?, &references)?)
}

fn references(cpu: &mut Batched, speech: &[f32]) -> Result<Vec<Reference>, Fault> {
    let reference = |samples: &[f32]| {
        let window = Window::plain(samples.to_vec());
        cpu.encode(&[(0, &window)], Folding::Always)?;
        let mut tokens = vec![cpu.model.vocab.special.start];
        let mut probabilities = Vec::new();
        for position in 0..STEPS.len() {
            let next = distribution(&cpu.backend.decode(&[feed(0, position, &tokens[position..])])?[0]);
            tokens.extend((0..).zip(&next).max_by(|a, b| a.1.total_cmp(b.1)).map(|(token, _)| token));
            probabilities.push(next);
        }
        let head_scores = cpu.backend.prefill(&[prefill(0, &tokens)])?.concat().concat();
        Ok(Reference { window, tokens, probabilities, head_scores })
    };
    [&speech[..speech.len() / 4], &speech[speech.len() * 5 / 6..]].into_iter().map(reference).collect()
}

fn compare(engine: &mut Batched, references: &[Reference]) -> Result<Verdict, Fault> {
    let reference = |slot: Slot| &references[slot % references.len()];
    let mut running = 0..engine.info.rows.min(ROWS);
    let windows: Vec<_> = running.clone().map(|slot| (slot, &reference(slot).window)).collect();
    engine.encode(&windows, Folding::Always)?;

    let prefills: Vec<Prefill> =
        running.clone().take(3).map(|slot| prefill(slot, &reference(slot).tokens)).collect();
    for (slot, heads) in engine.backend.prefill(&prefills)?.into_iter().enumerate() {
        let expected = &reference(slot).head_scores;
        let share =
            distance(expected, &heads.concat()) / expected.iter().map(|score| score.abs()).sum::<f32>();
        if is_excessive(share) {
            let percent = 100.0 * share;
            return Ok(Err(format!("the alignment heads' scores differ from the CPU's by {percent:.0}%")));
        }
    }
    for (position, rows) in STEPS.into_iter().enumerate() {
        // The first rows leave, so the others are moved.
        let leaving = running.len().saturating_sub(rows);
        running.by_ref().take(leaving).for_each(|slot| engine.backend.release(slot));
        engine.backend.fit_next_step();
        let next = |slot| feed(slot, position, &reference(slot).tokens[position..=position]);
        let feeds: Vec<Feed> = running.clone().map(next).collect();
        for (slot, scores) in running.clone().zip(engine.backend.decode(&feeds)?) {
            let share = distance(&reference(slot).probabilities[position], &distribution(&scores)) / 2.0;
            if is_excessive(share) {
                let rows = feeds.len();
                let percent = 100.0 * share;
                return Ok(Err(format!(
                    "in a step of {rows} rows, {percent:.0}% of the probability differs from the CPU's"
                )));
            }
        }
    }
    Ok(Ok(()))
}

fn feed(slot: Slot, position: usize, tokens: &[TokenId]) -> Feed<'_> {
    Feed { slot, position, tokens, opening: false, sampling: true }
}

fn prefill(slot: Slot, tokens: &[TokenId]) -> Prefill<'_> {
    Prefill { feed: feed(slot, 0, tokens), positions: SCORED_POSITIONS }
}

/// Each token's probability. The total is the device's own, and so is checked too.
fn distribution(scores: &Scores) -> Vec<f32> {
    let total = log_sum_exp(&[scores.text_total, log_sum_exp(&scores.special)]);
    scores.text.iter().chain(&scores.special).map(|logit| (logit - total).exp()).collect()
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum()
}

fn is_excessive(share: f32) -> bool {
    share.is_nan() || share > TOLERANCE
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kernels;
    use crate::whisper::tests::{self, speech};

    #[test]
    fn it_passes_in_any_language_and_notices_a_row_with_the_wrong_audio() {
        let load = || tests::load(Settings::tiny(Kernels::Ggml));
        let mut references = references(&mut load(), &speech("tests/fixtures/german.opus")).unwrap();
        assert_eq!(compare(&mut load(), &references).unwrap(), Ok(()));
        references[1].window = references[0].window.clone();
        assert!(compare(&mut load(), &references).unwrap().is_err());
    }
}
