//! What a model gets of a request's prompt and keywords.

use std::collections::HashSet;

use whisperq_model::{ModelRef, Tokens, Window};
use whisperq_protocol::language::Language;
use whisperq_protocol::{MAX_KEYWORD_CHARS, MAX_KEYWORDS, Options, Task, quoted};

use crate::text_language::is_foreign;

/// A prompt's words, each once and in order.
#[derive(Debug, Default, PartialEq)]
struct Vocabulary {
    /// The words that a capital or a digit marks as a name.
    names: Vec<String>,
    others: Vec<String>,
}

impl Vocabulary {
    fn new(prompt: &str) -> Self {
        // German gives every noun a capital. A list in any language gives one to its first entry too.
        let marks_names = is_foreign(prompt, Language::parse("de").unwrap_or(Language::ENGLISH))
            || !is_foreign(prompt, Language::ENGLISH);
        let mut found = Self::default();
        let mut seen = HashSet::new();
        for sentence in prompt.split_inclusive(['.', '!', '?', ':', '\n']) {
            let is_joining = |letter: char| matches!(letter, '-' | '\'' | '’');
            let pieces = sentence.split(|letter: char| !letter.is_alphanumeric() && !is_joining(letter));
            let words: Vec<&str> =
                pieces.map(|piece| piece.trim_matches(is_joining)).filter(|it| !it.is_empty()).collect();
            let is_shouted = !sentence.contains(char::is_lowercase) && !is_list(sentence);
            let is_title = !words.iter().any(|word| word.starts_with(char::is_lowercase));
            for (index, word) in words.into_iter().enumerate() {
                let word = word.strip_suffix("'s").or(word.strip_suffix("’s")).unwrap_or(word);
                let has_capital =
                    word.starts_with(char::is_uppercase) && (is_title || (index > 0 && marks_names));
                // Capitals throughout may be only emphasis, and a name's spelling is laid over the text.
                let is_name = word.contains(char::is_numeric)
                    || (word.contains(char::is_lowercase)
                        && (has_capital || word.chars().skip(1).any(char::is_uppercase)));
                let is_word = (3..=MAX_KEYWORD_CHARS).contains(&word.chars().count())
                    && word.contains(char::is_alphabetic);
                if is_word && seen.insert((word.to_lowercase(), is_name)) {
                    let list = if is_name { &mut found.names } else { &mut found.others };
                    list.push(if is_shouted { word.to_lowercase() } else { word.to_owned() });
                }
            }
        }
        // Whisper too keeps the end of a prompt that is too long.
        for list in [&mut found.names, &mut found.others] {
            list.drain(..list.len().saturating_sub(MAX_KEYWORDS));
        }
        found
    }
}

/// A request's prompt and keywords, read once for all models.
pub struct PromptText<'a> {
    text: &'a str,
    keywords: &'a [String],
    vocabulary: Vocabulary,
}

impl<'a> PromptText<'a> {
    /// `None` if the request has neither.
    pub fn new(options: &'a Options) -> Option<Self> {
        let text = options.prompt.as_deref().unwrap_or_default();
        let keywords = options.keywords.as_deref().unwrap_or_default();
        let is_given = !keywords.is_empty() || !text.trim().is_empty();
        is_given.then(|| Self { text, keywords, vocabulary: Vocabulary::new(text) })
    }
}

/// A prompt in a model's own tokens.
#[derive(Clone, Default)]
pub struct Prompt {
    text: String,
    /// The keywords and the prompt's names, without its sentences.
    names: Tokens,
}

impl Prompt {
    /// Gives `template` the prompt and the keywords, in the form that its model takes.
    pub fn new(
        given: &PromptText,
        model: ModelRef,
        template: &mut Window,
        warnings: &mut Vec<String>,
    ) -> Self {
        let PromptText { text, keywords, vocabulary: Vocabulary { names, others } } = given;
        let name = model.name();
        let all = [keywords, &names[..]].concat();
        if let Some(tree) = model.keywords(&all, others) {
            let left_out: Vec<_> =
                tree.unspellable().iter().filter_map(|index| keywords.get(*index)).collect();
            warnings.extend(left_out.first().map(|first| quoted(first)).map(|first| {
                let count = left_out.len();
                format!("{count} of the keywords, such as {first}, have characters that {name} cannot write, and were ignored")
            }));
            template.keywords = Some(tree);
            return Self::default();
        }
        let room = model.capabilities().max_prompt_tokens;
        let mut tokens = model.tokenize(text);
        let count = tokens.len();
        if count > room {
            warnings.push(format!("the prompt has {count} tokens, and only the last {room} were used"));
            tokens.keep_last(room);
        }
        let listed = list(keywords, model, room - tokens.len());
        if listed.len() < keywords.len() {
            let fit = listed.len();
            let count = keywords.len();
            warnings.push(format!("only the first {fit} of {count} keywords fit the prompt of {name}"));
        }
        template.decoder.prompt = Tokens::concat(listed.into_iter().chain([tokens]));
        Self { text: text.to_string(), names: Tokens::concat(list(&all, model, room)) }
    }

    /// What a window in this language gets in place of the whole prompt, if it must not get that: Whisper goes on
    /// in the prompt's language, whatever is spoken.
    pub fn substitute(&self, language: Language, task: Task) -> Option<&Tokens> {
        let written = if task == Task::Translate { Language::ENGLISH } else { language };
        (is_foreign(&self.text, written) && !is_list(&self.text)).then_some(&self.names)
    }
}

/// Whether the text is terms with commas or line breaks between them, which are in no language.
fn is_list(text: &str) -> bool {
    text.split([',', ';', '\n']).all(|term| term.split_whitespace().count() < 3 && term.chars().count() < 40)
}

/// The tokens of each word, as a list with commas, as far as they fit.
fn list(words: &[String], model: ModelRef, mut room: usize) -> Vec<Tokens> {
    let entry = |(index, word): (usize, &String)| {
        let tokens = model.tokenize(&format!("{word}{}", if index + 1 < words.len() { ',' } else { '.' }));
        room = room.checked_sub(tokens.len())?;
        Some(tokens)
    };
    words.iter().enumerate().map_while(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_told_from_the_other_words_of_a_prompt() {
        for (prompt, names, others) in [
            (
                "Today Ada Lovelace's team runs gRPC on k8s. I use it.",
                "Ada Lovelace gRPC k8s",
                "Today team runs use",
            ),
            ("TRANSCRIBE THIS CALL. It is about NATS.", "", "transcribe this call about NATS"),
            ("Artevelde, San Luis\r\nO'Brien", "Artevelde San Luis O'Brien", ""),
            (
                "Wir sprechen heute mit den Kunden über die Rechnung und das iPhone.",
                "iPhone",
                "Wir sprechen heute mit den Kunden über die Rechnung und das",
            ),
        ] {
            let found = Vocabulary::new(prompt);
            assert_eq!([found.names.join(" "), found.others.join(" ")], [names, others]);
        }
    }
}
