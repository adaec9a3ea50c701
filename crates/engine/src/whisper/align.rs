//! Each token's time, from where the alignment heads look while the finished text is read once more.

use std::sync::{Arc, mpsc};

use rayon::ThreadPool;
use rayon::prelude::*;
use whisperq_model::{Hypothesis, TokenId, Window, WindowId};
use whisperq_protocol::seconds;

use super::model::{Model, SAMPLES_PER_POSITION};
use super::network::{Feed, HeadScores, Prefill, Slot};
use super::row;

/// The median filter's width in positions.
const MEDIAN_WIDTH: usize = 7;

/// A finished text whose tokens are to be timed.
pub struct Alignment {
    hypothesis: Hypothesis,
    tokens: Vec<TokenId>,
    /// Index of the token before the text. Attention finds a token while the one before it is read.
    first: usize,
    samples: usize,
}

impl Alignment {
    pub fn new(window: &Window, hypothesis: Hypothesis, model: &Model) -> Self {
        let special = &model.vocab.special;
        let mut tokens = vec![special.start];
        tokens.extend(row::instruction(hypothesis.language, window.task, special));
        let first = tokens.len();
        tokens.push(special.no_timestamps);
        tokens.extend(hypothesis.tokens().map(|token| token.id));
        tokens.truncate(model.dims().context);
        Self { samples: hypothesis.resume_at.unwrap_or(window.samples.len()), hypothesis, tokens, first }
    }

    fn positions(&self) -> usize {
        self.samples.div_ceil(SAMPLES_PER_POSITION).max(1)
    }

    pub fn prefill(&self, slot: Slot) -> Prefill<'_> {
        let feed = Feed { slot, position: 0, tokens: &self.tokens, opening: false, sampling: false };
        Prefill { feed, positions: self.positions() }
    }

    /// `heads` is what the backend gave for `prefill`.
    pub fn finish(mut self, heads: HeadScores) -> Hypothesis {
        let onsets = onsets(heads, self.positions(), self.first);
        let time = |index: usize| {
            seconds(onsets.get(index).map_or(self.samples, |onset| onset * SAMPLES_PER_POSITION))
        };
        for (index, token) in
            self.hypothesis.segments.iter_mut().flat_map(|segment| &mut segment.tokens).enumerate()
        {
            token.time = Some(time(index)..time(index + 1));
        }
        self.hypothesis
    }
}

/// Finishes alignments on other threads, so that the inference thread can go on feeding a GPU.
pub struct Aligner {
    pool: Arc<ThreadPool>,
    pending: Vec<(WindowId, mpsc::Receiver<Hypothesis>)>,
}

impl Aligner {
    pub fn new(pool: Arc<ThreadPool>) -> Self {
        Self { pool, pending: Vec::new() }
    }

    pub fn begin(&mut self, id: WindowId, alignment: Alignment, heads: HeadScores) {
        let (sender, receiver) = mpsc::channel();
        self.pending.push((id, receiver));
        self.pool.spawn(move || drop(sender.send(alignment.finish(heads))));
    }

    pub fn cancel(&mut self, id: WindowId) {
        self.pending.retain(|(pending, _)| *pending != id);
    }

    /// Takes the finished alignments. With `wait`, it first waits for all of them.
    pub fn finished(&mut self, wait: bool) -> Vec<(WindowId, Hypothesis)> {
        let mut finished = Vec::new();
        self.pending.retain(|(id, receiver)| {
            let hypothesis = if wait { receiver.recv().ok() } else { receiver.try_recv().ok() };
            hypothesis.map(|hypothesis| finished.push((*id, hypothesis))).is_none()
        });
        finished
    }
}

/// For each token from `first` on, the position at which it takes over from the one before. Each
/// head has a row of `positions` attention scores for every token.
fn onsets(mut heads: HeadScores, positions: usize, first: usize) -> Vec<usize> {
    heads.par_iter_mut().for_each(|scores| standardise(scores, positions));
    let mut affinity = heads.pop().unwrap_or_default();
    for head in heads {
        affinity.iter_mut().zip(head).for_each(|(sum, weight)| *sum += weight);
    }
    dynamic_time_warp(&affinity[first * positions..], positions)
}

/// Turns scores into how much more each token attends to a position than the others do, and median-filters that.
fn standardise(scores: &mut [f32], positions: usize) {
    let tokens = (scores.len() / positions) as f32;
    let mut means = vec![0.0; positions];
    let mut squares = vec![0.0; positions];
    for row in scores.chunks_mut(positions) {
        let peak = row.iter().copied().fold(f32::MIN, f32::max);
        row.iter_mut().for_each(|score| *score = (*score - peak).max(-30.0).exp());
        let total: f32 = row.iter().sum();
        for ((weight, mean), square) in row.iter_mut().zip(&mut means).zip(&mut squares) {
            *weight /= total;
            *mean += *weight / tokens;
            *square += *weight * *weight / tokens;
        }
    }
    let spreads: Vec<f32> =
        means.iter().zip(squares).map(|(mean, square)| (square - mean * mean).max(1e-24).sqrt()).collect();
    for row in scores.chunks_mut(positions) {
        let standard = |at: usize| (row[at] - means[at]) / spreads[at];
        let padded: Vec<f32> = (0..positions + MEDIAN_WIDTH - 1)
            .map(|at| standard(at.saturating_sub(MEDIAN_WIDTH / 2).min(positions - 1)))
            .collect();
        row.iter_mut().zip(padded.windows(MEDIAN_WIDTH)).for_each(|(out, around)| *out = median(around));
    }
}

fn median(values: &[f32]) -> f32 {
    let mut values: [f32; MEDIAN_WIDTH] = std::array::from_fn(|at| values[at]);
    for sorted in 0..=MEDIAN_WIDTH / 2 {
        for at in 1..MEDIAN_WIDTH - sorted {
            let a = values[at - 1];
            let b = values[at];
            (values[at - 1], values[at]) = (if a < b { a } else { b }, if a < b { b } else { a });
        }
    }
    values[MEDIAN_WIDTH / 2]
}

/// Each token's onset, on the monotonic path through all tokens and positions that has the most affinity.
fn dynamic_time_warp(affinity: &[f32], positions: usize) -> Vec<usize> {
    let tokens = affinity.len() / positions;
    let stride = positions + 1;
    let mut best = vec![f32::NEG_INFINITY; (tokens + 1) * stride];
    best[0] = 0.0;
    let before = |best: &[f32], cell: usize| {
        [cell - stride - 1, cell - stride, cell - 1]
            .into_iter()
            .reduce(|a, b| if best[b] > best[a] { b } else { a })
    };
    for (token, row) in affinity.chunks(positions).enumerate() {
        for (cell, affinity) in ((token + 1) * stride + 1..).zip(row) {
            best[cell] = affinity + before(&best, cell).map_or(0.0, |from| best[from]);
        }
    }
    let mut onsets = vec![0; tokens];
    let mut cell = best.len() - 1;
    while cell >= stride && !cell.is_multiple_of(stride) {
        onsets[cell / stride - 1] = cell % stride - 1;
        cell = before(&best, cell).unwrap_or(0);
    }
    onsets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn onsets_follow_the_attention_and_never_go_back() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut edges = vec![0];
            (0..random.usize(3..12)).for_each(|at| edges.push(edges[at] + random.usize(6..30)));
            let positions = edges[edges.len() - 1];
            let mut head = || -> Vec<f32> {
                let cells = edges
                    .windows(2)
                    .flat_map(|span| (0..positions).map(|at| (span[0]..span[1]).contains(&at)));
                cells.map(|looks| f32::from(looks) * 6.0 + random.f32()).collect()
            };
            let found = onsets(vec![head(), head()], positions, 0);
            assert!(
                found.iter().zip(&edges).all(|(found, edge)| found.abs_diff(*edge) <= 1),
                "{found:?} {edges:?}"
            );
            for junk in [f32::NAN, 0.0] {
                let found = onsets(vec![vec![junk; 5 * (seed as usize + 1)]], seed as usize + 1, 1);
                assert!(found.len() == 4 && found.is_sorted());
            }
        }
    }
}
