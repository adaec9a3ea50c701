//! Second opinions. A model that can neither tell a language by its sound nor be told one writes first, and one that
//! can is asked only where `quality::opinion` doubts the text.

use std::ops::Range;
use std::sync::Arc;

use whisperq_model::Hypothesis;
use whisperq_protocol::SAMPLE_RATE;
use whisperq_protocol::language::Language;

use super::retry::{Outcome, Plan};
use super::vote::LanguageRun;
use super::window::Goal;
use crate::data::Pass;
use crate::quality::Candidate;
use crate::quality::language::{SURE, speech_s};
use crate::quality::opinion::{self, Choice};
use crate::text_language::{self, Guess};

/// A language is detected on at most this many samples. That costs a fifth of a full window.
const EXCERPT: usize = 6 * SAMPLE_RATE;

impl Plan<'_> {
    /// The language of a range, for which the plan's model gave these passes.
    pub fn identify(&self, range: Range<usize>, passes: &[Pass]) -> Outcome<LanguageRun> {
        let expected = self.expected;
        let candidate = Candidate::new(self.span, &range, passes);
        let by_text = text_language::identify(&candidate.text, &self.route().template.languages);
        let weight = speech_s(self.span, passes);
        let as_expected = |probability| {
            let guess = expected.map_or(by_text, |language| Guess { language, probability });
            LanguageRun::new(range.clone(), guess, weight)
        };
        if !opinion::doubts_language(&candidate, by_text, expected) {
            let run = as_expected(1.0);
            return Ok(LanguageRun { is_independent: run.is_sure, ..run });
        }
        let is_unknown = opinion::is_nonsense(&candidate, by_text);
        let unsure = LanguageRun { is_sure: false, is_unknown, ..as_expected(0.0) };
        let Some(second) = self.routes.second() else {
            let run = LanguageRun { is_independent: true, ..LanguageRun::new(range, by_text, weight) };
            return Ok(if run.is_sure && !is_unknown { run } else { unsure });
        };
        // Where the second model's text will be wanted anyway, one window gives that and the language.
        let second = match opinion::is_garbled(&candidate) || (range.len() <= EXCERPT && expected.is_some()) {
            true => self.on(second).result(range.clone(), Goal::Text(None))?,
            false => self.on(second).detect_by_sound(range.clone(), by_text.language)?,
        };
        let by_sound = Guess::of(&second);
        if !opinion::accepts_detection(&candidate, by_text, by_sound, expected) {
            return Ok(unsure);
        }
        let run =
            LanguageRun::new(range, by_sound, weight.max(opinion::detected_speech_s(&candidate, &second)));
        let is_agreed = expected.is_some_and(|language| opinion::both_reject(&candidate, by_sound, language));
        let is_unknown = is_unknown && by_sound.probability < SURE;
        Ok(LanguageRun { is_independent: run.is_sure || is_agreed, is_unknown, ..run })
    }

    /// Detects on an excerpt, and on the whole range only if the excerpt disagrees with the text.
    fn detect_by_sound(&self, range: Range<usize>, text: Language) -> Outcome<Arc<Hypothesis>> {
        let voice = range.start + self.span.voice_range(range.clone()).map_or(0, |voice| voice.start);
        let start = voice.min(range.end.saturating_sub(EXCERPT)).max(range.start);
        let excerpt = self.result(start..range.end.min(start + EXCERPT), Goal::Language)?;
        if excerpt.language == text { Ok(excerpt) } else { self.result(range, Goal::Language) }
    }

    /// This pass, or the second model's passes if this one is doubtful and they are better.
    pub fn review(&self, pass: Pass) -> Outcome<Vec<Pass>> {
        let Pass { range, language, .. } = pass.clone();
        let first = Candidate::new(self.span, &range, std::slice::from_ref(&pass));
        let marked = |kept| vec![Pass { kept: kept && !first.text.is_empty(), ..pass }];
        if !opinion::doubts_text(&first, language) {
            return Ok(marked(true));
        }
        let knows = |second: &usize| {
            self.routes.all.get(*second).is_none_or(|route| route.template.languages.contains(&language))
        };
        let check = |second| self.on(second).decode(range.clone(), Some(language));
        let checked = self.routes.second().filter(knows).map(check).transpose()?;
        let second = checked.as_ref().map(|checked| Candidate::new(self.span, &range, checked));
        Ok(match opinion::choose(&first, second.as_ref(), language) {
            Choice::Second => checked.unwrap_or_default(),
            choice => marked(choice == Choice::First),
        })
    }
}
