//! Second opinions. A model that can neither tell a language by its sound nor be told one writes first, and one that
//! can is asked only where `quality::opinion` doubts the text.

use std::ops::Range;
use std::sync::Arc;

use whisperq_model::Hypothesis;
use whisperq_protocol::SAMPLE_RATE;
use whisperq_protocol::language::Language;

use super::language::Stretch;
use super::retry::{Goal, Outcome, Part, Pass, Plan};
use crate::quality::language::{SURE, speech_s};
use crate::quality::opinion::{self, Choice};
use crate::quality::reading::Reading;
use crate::text_language;

/// A language is detected on at most this many samples. That costs a fifth of a full window.
const EXCERPT: usize = 6 * SAMPLE_RATE;

impl Plan<'_> {
    /// The language of a range, for which `route` gave these passes.
    pub fn identify(
        &self,
        route: usize,
        range: Range<usize>,
        passes: &[Pass],
        expected: Option<Language>,
    ) -> Outcome<Stretch> {
        let (known, reading) =
            (&self.routes.all[route].template.languages, Reading::new(self.span, &range, passes));
        let read = text_language::identify(&reading.text, known);
        let weight = speech_s(self.span, passes);
        if !opinion::doubts_language(&reading, read, expected) {
            let own = Stretch::new(range, expected.map_or(read, |language| (language, 1.0)), weight);
            return Ok(Stretch { is_independent: own.is_sure, ..own });
        }
        let is_unknown = opinion::is_nonsense(&reading, read);
        let guess = Stretch::new(range.clone(), expected.map_or(read, |language| (language, 0.0)), weight);
        let unsure = Stretch { is_sure: false, is_unknown, ..guess };
        let Some(second) = self.routes.second() else {
            let own = Stretch { is_independent: true, ..Stretch::new(range, read, weight) };
            return Ok(if own.is_sure && !is_unknown { own } else { unsure });
        };
        let heard = self.hear(second, &range, &reading, read.0, expected)?;
        if !opinion::believes(&reading, read, &heard, expected) {
            return Ok(unsure);
        }
        let found = (heard.language, heard.language_probability);
        let stretch = Stretch::new(range, found, weight.max(opinion::heard_s(&reading, &heard)));
        let is_agreed = expected.is_some_and(|language| opinion::agree_on(&reading, &heard, language));
        let is_unknown = is_unknown && heard.language_probability < SURE;
        Ok(Stretch { is_independent: stretch.is_sure || is_agreed, is_unknown, ..stretch })
    }

    /// The second model's detection, on an excerpt if that settles it.
    fn hear(
        &self,
        route: usize,
        range: &Range<usize>,
        reading: &Reading,
        read: Language,
        expected: Option<Language>,
    ) -> Outcome<Arc<Hypothesis>> {
        // Where its text will be wanted anyway, one window gives both.
        if opinion::is_lost(reading) || (range.len() <= EXCERPT && expected.is_some()) {
            return self.result(Part { range: range.clone(), route, goal: Goal::Text(None) });
        }
        let voice =
            self.span.voice_range(range.clone()).map_or(range.start, |voice| range.start + voice.start);
        let start = voice.min(range.end.saturating_sub(EXCERPT)).max(range.start);
        let heard =
            self.result(Part { range: start..range.end.min(start + EXCERPT), route, goal: Goal::Language })?;
        if heard.language == read {
            return Ok(heard);
        }
        self.result(Part { range: range.clone(), route, goal: Goal::Language })
    }

    /// This pass, or the second model's if it is doubtful and they are better.
    pub fn review(&self, pass: Pass) -> Outcome<Vec<Pass>> {
        let (range, language) = (pass.range.clone(), pass.language);
        let first = Reading::new(self.span, &range, std::slice::from_ref(&pass));
        let marked = |kept| vec![Pass { kept: kept && !first.text.is_empty(), ..pass }];
        if !opinion::doubts_text(&first, language) {
            return Ok(marked(true));
        }
        let knows = |second: &usize| {
            self.routes.all.get(*second).is_none_or(|route| route.template.languages.contains(&language))
        };
        let check = |second| self.decode(second, range.clone(), Some(language));
        let checked = self.routes.second().filter(knows).map(check).transpose()?;
        let second = checked.as_ref().map(|checked| Reading::new(self.span, &range, checked));
        Ok(match opinion::choose(&first, second.as_ref(), language) {
            Choice::Second => checked.unwrap_or_default(),
            choice => marked(choice == Choice::First),
        })
    }
}
