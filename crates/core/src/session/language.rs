//! Which language each stretch of a span is in, and which one the recording is in.

use std::collections::BTreeMap;
use std::ops::Range;

use whisperq_protocol::SAMPLE_RATE;
use whisperq_protocol::language::Language;

use super::Span;
use super::retry::{Outcome, Pass, Plan, all};
use crate::quality::reading::Reading;
use crate::quality::{coverage, language as quality, opinion};

/// The language is that of most of this many seconds of speech.
const VOTING_S: f64 = 120.0;
/// The vote ends sooner if this many samples or spans are waiting for it.
pub const MAX_HELD_SAMPLES: usize = 180 * SAMPLE_RATE;
const MAX_HELD_SPANS: usize = 500;
/// A language may change at a pause of this many seconds, after as much voice as the second.
const PAUSE_S: f64 = 0.25;
const UTTERANCE_S: f64 = 1.5;

#[derive(Clone)]
pub struct Stretch {
    pub range: Range<usize>,
    pub language: Language,
    pub probability: f32,
    /// The seconds of speech that it counts for in the vote.
    pub weight: f64,
    /// The detection can be relied on.
    pub is_sure: bool,
    /// It is written in its language whichever is expected.
    pub is_independent: bool,
    /// No model makes sense of it.
    pub is_unknown: bool,
}

impl Stretch {
    pub fn new(range: Range<usize>, (language, probability): (Language, f32), weight: f64) -> Self {
        let is_sure = quality::is_sure(probability, weight);
        Self { range, language, probability, weight, is_sure, is_independent: false, is_unknown: false }
    }
}

/// What is known of a span's language before it is heard.
#[derive(Clone, Copy, Default)]
pub struct Expected {
    /// As given, voted for, or last spoken on a live channel.
    pub language: Option<Language>,
    /// With `language: "mixed"`.
    pub changes: bool,
}

impl Plan<'_> {
    /// Those that a range's language is judged by. Parakeet writes nothing for some windows of clear speech, which
    /// says nothing about their language.
    fn first_passes(&self, route: usize, range: Range<usize>) -> Outcome<Vec<Pass>> {
        let passes = self.decode(route, range.clone(), self.routes.given)?;
        if self.routes.all[route].detects || passes.iter().any(|pass| pass.kept) {
            return Ok(passes);
        }
        self.decode_in_halves(route, range, self.routes.given)
    }

    /// `None` if there was no voice to decode.
    fn detected(
        &self,
        route: usize,
        range: Range<usize>,
        expected: Option<Language>,
    ) -> Outcome<Option<Stretch>> {
        let passes = self.first_passes(route, range.clone())?;
        let Some(first) = passes.iter().find(|pass| pass.kept).or(passes.first()) else { return Ok(None) };
        if !self.routes.all[route].detects {
            return self.identify(route, range, &passes, expected).map(Some);
        }
        let found = (first.hypothesis.language, first.hypothesis.language_probability);
        Ok(Some(Stretch::new(range, found, quality::speech_s(self.span, &passes))))
    }

    /// The span, divided where its language changes. Its utterances are decoded one by one if changes are
    /// expected, or if the text of the whole suggests them.
    pub fn stretches(&self, expected: Expected) -> Outcome<Vec<Stretch>> {
        let (span, range, route) =
            (self.span, 0..self.span.samples.len(), self.routes.writer(expected.language));
        let detects = self.routes.all[route].detects;
        // A model that can be told the language is trusted with it.
        if let Some(given) = self.routes.given.filter(|_| detects) {
            return Ok(vec![Stretch::new(range, (given, 1.0), 0.0)]);
        }
        let Some(whole) = self.detected(route, range.clone(), expected.language)? else {
            return Ok(Vec::new());
        };
        let (passes, utterances) = (self.first_passes(route, range.clone())?, utterances(span));
        let may_be_mixed = || {
            if detects {
                return quality::may_be_mixed(span, &passes);
            }
            // It skips some speech in a language that it lacks.
            let is_skipped = |gap: Range<usize>| span.voice_in(gap) >= 2.0 * UTTERANCE_S;
            opinion::is_uneven(&Reading::new(span, &range, &passes), whole.language)
                || coverage::gaps(span, range.clone(), &passes).into_iter().any(is_skipped)
        };
        if utterances.len() < 2 || span.evidence.is_weak() || !(expected.changes || may_be_mixed()) {
            return Ok(vec![whole]);
        }
        let detect = |range: Range<usize>| self.detected(route, range, self.routes.given);
        let sure =
            all(utterances.into_iter().map(detect))?.into_iter().flatten().filter(|stretch| stretch.is_sure);
        // An unsure utterance goes with the one after it, or at the end with the one before.
        let mut stretches: Vec<Stretch> = Vec::new();
        for next in sure {
            match stretches.last_mut() {
                Some(last) if last.language == next.language => {
                    (last.range.end, last.weight) = (next.range.end, last.weight + next.weight);
                    last.probability = last.probability.max(next.probability);
                    last.is_independent |= next.is_independent;
                }
                last => {
                    let start = last.map_or(0, |last| last.range.end);
                    stretches.push(Stretch { range: start..next.range.end, ..next });
                }
            }
        }
        stretches.last_mut().into_iter().for_each(|last| last.range.end = range.end);
        Ok(if stretches.iter().all(|stretch| stretch.language == whole.language) {
            vec![whole]
        } else {
            stretches
        })
    }
}

fn utterances(span: &Span) -> Vec<Range<usize>> {
    let (mut found, mut start, end) = (Vec::new(), 0, span.samples.len());
    for (at, _) in span.breaks().filter(|(_, seconds)| *seconds >= PAUSE_S) {
        if span.voice_in(start..at) >= UTTERANCE_S && span.voice_in(at..end) >= UTTERANCE_S {
            found.push(std::mem::replace(&mut start, at)..at);
        }
    }
    found.push(start..end);
    found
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
    /// Returns whether the span must wait for the result. Those before the first words need not.
    pub fn add(&mut self, span: &Span, stretches: &[Stretch]) -> bool {
        for stretch in stretches.iter().filter(|stretch| stretch.weight > 0.0) {
            *self.tally.entry(stretch.language).or_default() +=
                stretch.weight * f64::from(stretch.probability);
            self.speech_s += stretch.weight;
        }
        if !self.tally.is_empty() {
            (self.held_samples, self.held_spans) =
                (self.held_samples + span.samples.len(), self.held_spans + 1);
        }
        !self.tally.is_empty()
    }

    pub fn is_settled(&self) -> bool {
        self.speech_s >= VOTING_S
            || self.tally.values().any(|seconds| *seconds > VOTING_S / 2.0)
            || self.held_samples >= MAX_HELD_SAMPLES
            || self.held_spans >= MAX_HELD_SPANS
    }

    /// With its probability over all the speech that voted.
    pub fn leader(&self) -> Option<(Language, f64)> {
        let (language, seconds) = self.tally.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
        Some((*language, seconds / self.speech_s))
    }
}
