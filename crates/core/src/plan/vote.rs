//! Settles a recording's language from those of its first spans.

use std::collections::BTreeMap;
use std::ops::Range;

use whisperq_protocol::SAMPLE_RATE;
use whisperq_protocol::language::Language;

use crate::data::Span;
use crate::quality::language::is_sure;
use crate::text_language::Guess;

/// The language is that of most of this many seconds of speech.
const VOTING_S: f64 = 120.0;
/// The vote ends sooner if this many samples or spans are waiting for it.
pub const MAX_HELD_SAMPLES: usize = 180 * SAMPLE_RATE;
const MAX_HELD_SPANS: usize = 500;

/// A range of a span's samples that is in one language.
pub struct LanguageRun {
    pub range: Range<usize>,
    pub language: Language,
    pub probability: f32,
    /// The seconds of speech that the run counts for in the vote.
    pub weight: f64,
    /// The detection can be relied on.
    pub is_sure: bool,
    /// The run is written in its own language, whichever is imposed on the span.
    pub is_independent: bool,
    /// No model makes sense of the speech.
    pub is_unknown: bool,
}

impl LanguageRun {
    pub fn new(range: Range<usize>, Guess { language, probability }: Guess, weight: f64) -> Self {
        let is_sure = is_sure(probability, weight);
        Self { range, language, probability, weight, is_sure, is_independent: false, is_unknown: false }
    }
}

#[derive(Default)]
pub struct Votes {
    /// Seconds of speech, each times its probability.
    tally: BTreeMap<Language, f64>,
    speech_s: f64,
    held_samples: usize,
    held_spans: usize,
}

impl Votes {
    /// Returns whether the span must wait for the result. Spans before the first words need not.
    pub fn add(&mut self, span: &Span, runs: &[LanguageRun]) -> bool {
        for run in runs.iter().filter(|run| run.weight > 0.0) {
            *self.tally.entry(run.language).or_default() += run.weight * f64::from(run.probability);
            self.speech_s += run.weight;
        }
        if !self.tally.is_empty() {
            self.held_samples += span.samples.len();
            self.held_spans += 1;
        }
        !self.tally.is_empty()
    }

    pub fn is_settled(&self) -> bool {
        self.speech_s >= VOTING_S
            || self.tally.values().any(|seconds| *seconds > VOTING_S / 2.0)
            || self.held_samples >= MAX_HELD_SAMPLES
            || self.held_spans >= MAX_HELD_SPANS
    }

    /// The leading language, with its probability over all the speech that voted.
    pub fn leader(&self) -> Option<(Language, f64)> {
        let (language, seconds) = self.tally.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
        Some((*language, seconds / self.speech_s))
    }
}
