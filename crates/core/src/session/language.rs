//! Which language each stretch of a span is in, and which one the recording is in.

use std::collections::BTreeMap;
use std::ops::Range;

use whisperq_protocol::SAMPLE_RATE;
use whisperq_protocol::language::Language;

use super::retry::{Outcome, Pass, Plan, all};
use super::{Evidence, Span};
use crate::quality::language as quality;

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
}

impl Stretch {
    pub fn given(range: Range<usize>, language: Language) -> Self {
        Self { range, language, probability: 1.0, weight: 0.0, is_sure: false }
    }
}

impl Plan<'_> {
    /// `None` if there was no voice to decode.
    fn detected(&self, range: Range<usize>, passes: &[Pass]) -> Option<Stretch> {
        let first = passes.iter().find(|pass| pass.kept || self.routes.hands_over(pass.hypothesis.language));
        let first = first.or(passes.first())?;
        let (language, probability) = (first.hypothesis.language, first.hypothesis.language_probability);
        let weight = if self.routes.hands_over(language) {
            quality::unwritten_speech_s(self.span, first)
        } else {
            quality::speech_s(self.span, passes)
        };
        Some(Stretch { range, language, probability, weight, is_sure: quality::is_sure(probability, weight) })
    }

    /// Where the language was only detected, it takes the other model's text, which is needed anyway.
    fn may_be_mixed(&self, whole: &Stretch, passes: &[Pass]) -> Outcome<bool> {
        Ok(if self.routes.hands_over(whole.language) {
            quality::hesitates(whole.probability)
                || quality::may_be_mixed(self.span, &self.decode(whole.range.clone(), Some(whole.language))?)
        } else {
            self.routes.detects && quality::may_be_mixed(self.span, passes)
        })
    }

    /// The span, divided where its language changes. Its utterances are decoded one by one if
    /// `expects_changes`, or if the text of the whole suggests it.
    pub fn stretches(&self, expects_changes: bool) -> Outcome<Vec<Stretch>> {
        let (span, range) = (self.span, 0..self.span.samples.len());
        let passes = self.decode(range.clone(), None)?;
        let Some(whole) = self.detected(range.clone(), &passes) else { return Ok(Vec::new()) };
        let utterances = utterances(span);
        if utterances.len() < 2
            || span.evidence == Evidence::Faint
            || !(expects_changes || self.may_be_mixed(&whole, &passes)?)
        {
            return Ok(vec![whole]);
        }
        let detect = |range: Range<usize>| Ok(self.detected(range.clone(), &self.decode(range, None)?));
        let sure =
            all(utterances.into_iter().map(detect))?.into_iter().flatten().filter(|stretch| stretch.is_sure);
        // An unsure utterance goes with the one after it, or at the end with the one before.
        let mut stretches: Vec<Stretch> = Vec::new();
        for next in sure {
            match stretches.last_mut() {
                Some(last) if last.language == next.language => {
                    (last.range.end, last.weight) = (next.range.end, last.weight + next.weight);
                    last.probability = last.probability.max(next.probability);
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
