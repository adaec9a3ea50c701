//! How final text is written: in which script, and as it was spoken or as print has it.

use whisperq_protocol::language::{Language, Script};
use whisperq_protocol::{Options, Task};

use super::{Phrase, hesitations, numbers};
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

    /// It may leave the phrase without words.
    pub fn apply(self, phrase: &mut Phrase) {
        self.script.into_iter().for_each(|script| phrase.write_in(script));
        let language = if self.translated { Language::ENGLISH } else { phrase.language };
        // One language's filler or number may be another's word.
        if self.as_print && !is_foreign(&phrase.text(), language) {
            // First, so that two numbers with a hesitation between them stay two.
            numbers::write_as_digits(&mut phrase.words, language);
            let count = phrase.words.len();
            hesitations::remove(&mut phrase.words, language);
            if phrase.words.len() < count {
                phrase.fit();
            }
        }
    }
}
