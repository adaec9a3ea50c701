//! Which windows a span needs: one, and more if its text is too short for the speech in it.
//!
//! There is no state here but the hypotheses that have come back. After each one the whole plan is
//! followed again from its start, and ends in the span's passes or in the windows that are still
//! missing. So the order in which results arrive cannot matter.

use std::ops::Range;

use whisperq_engine::Hypothesis;
use whisperq_protocol::language::Language;
use whisperq_protocol::{samples, seconds};

use super::Span;
use crate::quality::{self, Reason, Verdict, coverage};

/// A hypothesis with words, and the sample of the span at which its window begins.
pub type Pass<'a> = (usize, &'a Hypothesis);

/// A window of a span.
#[derive(Clone, PartialEq)]
pub struct Part {
    pub range: Range<usize>,
    /// `None` detects it.
    pub language: Option<Language>,
}

pub struct Plan<'a> {
    pub span: &'a Span,
    pub results: &'a [(Part, Hypothesis)],
    pub language: Option<Language>,
    pub detect_voice: bool,
}

/// The passes, or else the windows that they wait for.
type Outcome<'a> = Result<Vec<Pass<'a>>, Vec<Part>>;

impl<'a> Plan<'a> {
    pub fn follow(&self) -> Outcome<'a> {
        let whole = 0..self.span.samples.len();
        let passes = self.decode(whole.clone(), self.language)?;
        self.retry_in_halves(whole, passes, if self.detect_voice { coverage::MAX_HALVINGS } else { 0 })
    }

    /// One window, and one more for the rest each time that the model stops early and says so.
    fn decode(&self, range: Range<usize>, language: Option<Language>) -> Outcome<'a> {
        let (mut passes, mut next) = (Vec::new(), Some(range.start));
        while let Some(from) = next.filter(|from| self.span.voice_in(*from..range.end) > 0.0) {
            let part = Part { range: from..range.end, language: language.or(language_of(&passes)) };
            let (_, hypothesis) =
                self.results.iter().find(|(done, _)| *done == part).ok_or_else(|| vec![part.clone()])?;
            next = hypothesis.resume_at.map(|at| from + at);
            let voice_s = self.detect_voice.then(|| self.span.voice_in(from..next.unwrap_or(range.end)));
            match quality::judge(hypothesis, voice_s) {
                Verdict::Accept if hypothesis.tokens().next().is_some() => passes.push((from, hypothesis)),
                Verdict::Drop(Reason::NoSpeech) => break,
                Verdict::Accept | Verdict::Drop(Reason::Invented) => {}
            }
        }
        Ok(passes)
    }

    fn retry_in_halves(&self, range: Range<usize>, passes: Vec<Pass<'a>>, halvings: usize) -> Outcome<'a> {
        if halvings == 0 || !coverage::leaves_voice_out(self.span, &range, &passes) {
            return Ok(passes);
        }
        let middle = middle(self.span, &range);
        let halves = [range.start..middle, middle..range.end];
        // The longer stretch is the better judge of the language.
        let language = language_of(&passes).or(self.language);
        let decoded = both(halves.clone().map(|half| self.decode(half, language)))?;
        if !(0..2).any(|half| coverage::is_fluent(self.span, &halves[half], &decoded[half])) {
            return Ok(passes);
        }
        let retry =
            |half: usize| self.retry_in_halves(halves[half].clone(), decoded[half].clone(), halvings - 1);
        let retried = both([0, 1].map(retry))?.concat();
        Ok(if coverage::prefers_halves(&passes, &retried) { retried } else { passes })
    }
}

fn both(outcomes: [Outcome; 2]) -> Result<[Vec<Pass>; 2], Vec<Part>> {
    match outcomes {
        [Ok(first), Ok(second)] => Ok([first, second]),
        outcomes => Err(outcomes.into_iter().filter_map(Result::err).flatten().collect()),
    }
}

fn language_of(passes: &[Pass]) -> Option<Language> {
    passes.first().map(|(_, hypothesis)| hypothesis.language)
}

/// In the longest pause that is not near either end, if there is one.
fn middle(span: &Span, range: &Range<usize>) -> usize {
    let centre = |pause: &Range<f64>| samples((pause.start + pause.end) / 2.0 - seconds(span.offset));
    let inner = range.start + range.len() / 5..range.end - range.len() / 5;
    let pauses = span.pauses.iter().filter(|pause| inner.contains(&centre(pause)));
    let longest = pauses.max_by(|a, b| (a.end - a.start).total_cmp(&(b.end - b.start)));
    longest.map_or(range.start + range.len() / 2, centre)
}
