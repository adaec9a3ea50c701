//! The stage that styles final phrases: in which script they are written, and whether as spoken or as print has them.

mod hesitations;
mod numbers;

use whisperq_protocol::language::{Language, Script};
use whisperq_protocol::{Options, SkipReason, Skipped, Task};

use crate::data::{Event, Phrase, Word};
use crate::text_language::is_foreign;

#[derive(Clone, Copy, Default)]
pub struct Style {
    pub script: Option<Script>,
    /// Hesitation sounds are left out, and numbers are digits.
    pub as_print: bool,
    /// The text is English, whatever was spoken.
    pub translated: bool,
}

impl Style {
    pub fn new(options: &Options) -> Self {
        Self {
            script: options.script(),
            as_print: options.verbatim != Some(true),
            translated: options.task == Some(Task::Translate),
        }
    }

    /// A phrase that is left without words moves to `skipped`.
    pub fn apply(self, event: &mut Event) {
        event.phrases.retain_mut(|phrase| {
            let spoken = phrase.text();
            self.rewrite(phrase);
            if phrase.words.is_empty() {
                let time = phrase.start..phrase.end;
                event.skipped.push(Skipped::new(time, SkipReason::Hesitation, Some(&spoken), phrase.channel));
            }
            !phrase.words.is_empty()
        });
    }

    fn rewrite(self, phrase: &mut Phrase) {
        self.script.into_iter().for_each(|script| convert_script(phrase, script));
        let language = if self.translated { Language::ENGLISH } else { phrase.language };
        // One language's filler or number may be another's word.
        if self.as_print && !is_foreign(&phrase.text(), language) {
            // Numbers go first, so that two with a hesitation between them stay two.
            numbers::write_as_digits(&mut phrase.words, language);
            let count = phrase.words.len();
            hesitations::remove(&mut phrase.words, language);
            if phrase.words.len() < count {
                phrase.fit();
            }
        }
    }
}

fn convert_script(phrase: &mut Phrase, script: Script) {
    let convert =
        |text: &str| if script == Script::Simplified { hanconv::t2s(text) } else { hanconv::s2tw(text) };
    // Which traditional character is meant can depend on the words around it.
    let whole = convert(&phrase.text());
    let keeps_length = whole.chars().count() == phrase.text().chars().count();
    let mut letters = whole.chars();
    for Word { text, .. } in &mut phrase.words {
        *text =
            if keeps_length { letters.by_ref().take(text.chars().count()).collect() } else { convert(text) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn phrases_are_rewritten_and_one_that_is_only_a_hesitation_is_skipped() {
        let phrases = vec![Phrase::spoken("Um.", 1, 0.0), Phrase::spoken("Uh, twenty five cats.", 1, 2.0)];
        let mut event = Event { phrases, ..Event::default() };
        Style { as_print: true, ..Style::default() }.apply(&mut event);
        let written: Vec<_> = event.phrases.iter().map(|phrase| (phrase.text(), phrase.start)).collect();
        assert_eq!(written, [(" 25 cats.".to_owned(), 2.5)]);
        assert_eq!(event.skipped, [Skipped::new(0.0..0.5, SkipReason::Hesitation, Some("Um."), 1)]);
    }
}
