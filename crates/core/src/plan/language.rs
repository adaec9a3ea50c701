//! Which language each part of a span is in.

use std::ops::Range;

use super::retry::{Outcome, Plan, all};
use super::vote::LanguageRun;
use crate::data::{Pass, Span};
use crate::quality::{Candidate, coverage, language as rules, opinion};
use crate::text_language::Guess;

/// The language may change at a pause of `PAUSE_S`, with `UTTERANCE_S` of voice on either side.
const PAUSE_S: f64 = 0.25;
const UTTERANCE_S: f64 = 1.5;

impl Plan<'_> {
    /// The span, divided where its language changes. Its utterances are decoded one by one if the request is `mixed`,
    /// or if the text of the whole suggests a change.
    pub fn language_runs(&self, mixed: bool) -> Outcome<Vec<LanguageRun>> {
        let Self { span, routes, .. } = *self;
        let range = 0..span.samples.len();
        // A model that can be told the language is trusted with it.
        if let Some(language) = routes.given.filter(|_| self.route().detects) {
            return Ok(vec![LanguageRun::new(range, Guess { language, probability: 1.0 }, 0.0)]);
        }
        let passes = self.first_passes(range.clone())?;
        let Some(whole) = self.detect(range.clone(), &passes)? else { return Ok(Vec::new()) };
        let may_be_mixed = || {
            if self.route().detects {
                return rules::may_be_mixed(span, &passes);
            }
            // Parakeet skips some speech in a language that it lacks.
            let is_skipped = |gap: Range<usize>| span.voice_in(gap) >= 2.0 * UTTERANCE_S;
            opinion::is_uneven(&Candidate::new(span, &range, &passes), whole.language)
                || coverage::gaps(span, range.clone(), &passes).into_iter().any(is_skipped)
        };
        let utterances = utterances(span);
        if utterances.len() < 2 || span.evidence.is_weak() || !(mixed || may_be_mixed()) {
            return Ok(vec![whole]);
        }
        let plan = Plan { expected: routes.given, ..*self };
        let detect = |range: Range<usize>| plan.detect(range.clone(), &plan.first_passes(range)?);
        // An unsure utterance goes with the one after it, or at the end with the one before.
        let mut runs: Vec<LanguageRun> = Vec::new();
        for next in all(utterances.into_iter().map(detect))?.into_iter().flatten().filter(|run| run.is_sure) {
            match runs.last_mut() {
                Some(last) if last.language == next.language => {
                    last.range.end = next.range.end;
                    last.weight += next.weight;
                    last.probability = last.probability.max(next.probability);
                    last.is_independent |= next.is_independent;
                }
                last => {
                    let start = last.map_or(0, |last| last.range.end);
                    runs.push(LanguageRun { range: start..next.range.end, ..next });
                }
            }
        }
        runs.last_mut().into_iter().for_each(|last| last.range.end = range.end);
        Ok(if runs.iter().all(|run| run.language == whole.language) { vec![whole] } else { runs })
    }

    /// The passes that a range's language is judged by. Parakeet writes nothing for some windows of clear speech,
    /// which says nothing about their language.
    fn first_passes(&self, range: Range<usize>) -> Outcome<Vec<Pass>> {
        let passes = self.decode(range.clone(), self.routes.given)?;
        if self.route().detects || passes.iter().any(|pass| pass.kept) {
            return Ok(passes);
        }
        self.decode_in_halves(range, self.routes.given)
    }

    /// `None` if there was no voice to decode.
    fn detect(&self, range: Range<usize>, passes: &[Pass]) -> Outcome<Option<LanguageRun>> {
        let Some(first) = passes.iter().find(|pass| pass.kept).or(passes.first()) else { return Ok(None) };
        if !self.route().detects {
            return self.identify(range, passes).map(Some);
        }
        Ok(Some(LanguageRun::new(range, Guess::of(&first.hypothesis), rules::speech_s(self.span, passes))))
    }
}

fn utterances(span: &Span) -> Vec<Range<usize>> {
    let end = span.samples.len();
    let mut found = Vec::new();
    let mut start = 0;
    for at in span.pauses.iter().filter(|it| it.end - it.start >= PAUSE_S).map(|it| span.middle_of(it)) {
        if span.voice_in(start..at) >= UTTERANCE_S && span.voice_in(at..end) >= UTTERANCE_S {
            found.push(std::mem::replace(&mut start, at)..at);
        }
    }
    found.push(start..end);
    found
}
