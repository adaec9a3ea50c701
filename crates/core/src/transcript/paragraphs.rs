//! Divides a transcript into paragraphs: at each change of speaker, and otherwise only where a sentence ends.

use whisperq_protocol::{Paragraph, rounded};

use super::cues::width;
use crate::data::Word;

/// A pause of this many seconds ends a paragraph of any length. The pause that is needed falls to none at `LONG` columns.
const PAUSE_S: f64 = 2.0;
const LONG: usize = 700;
/// A sentence that seems never to end, as in text without punctuation, is broken by the same rule at this many times the measures.
const ENDLESS: f64 = 3.0;

/// `words` come with their speakers.
pub fn divide<'a>(words: impl Iterator<Item = (&'a Word, Option<&'a str>)>) -> Vec<Paragraph> {
    let mut paragraphs: Vec<Paragraph> = Vec::new();
    let mut previous: Option<&Word> = None;
    let mut columns = 0;
    for (word, speaker) in words {
        let goes_on = |last: &&mut Paragraph| {
            let Some(previous) = previous else { return false };
            let pressure =
                (word.start - previous.end).max(0.0) / PAUSE_S + (columns as f64 / LONG as f64).powi(2);
            let has_punctuation = || last.text.contains(['.', '?', '!', '。', '？', '！']);
            let limit = match previous.ends_sentence() {
                true => 1.0,
                false if pressure >= ENDLESS && columns < 2 * LONG && has_punctuation() => f64::MAX,
                false => ENDLESS,
            };
            last.speaker.as_deref() == speaker && pressure < limit
        };
        if let Some(last) = paragraphs.last_mut().filter(goes_on) {
            last.text += &word.text;
            last.end = last.end.max(rounded(word.end));
        } else {
            let mut paragraph = Paragraph::default();
            paragraph.text = word.text.trim_start().to_owned();
            paragraph.start = rounded(word.start);
            paragraph.end = rounded(word.end);
            paragraph.speaker = speaker.map(str::to_owned);
            paragraphs.push(paragraph);
            columns = 0;
        }
        columns += width(&word.text);
        previous = Some(word);
    }
    paragraphs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Phrase;

    fn texts(phrases: &[(&str, f64, &str)]) -> Vec<String> {
        let phrases =
            Vec::from_iter(phrases.iter().map(|(text, start, who)| (Phrase::spoken(text, 0, *start), *who)));
        let words =
            phrases.iter().flat_map(|(phrase, who)| phrase.words.iter().map(|word| (word, Some(*who))));
        divide(words).into_iter().map(|paragraph| paragraph.text).collect()
    }

    #[test]
    fn a_paragraph_ends_at_another_speaker_a_long_pause_or_a_length_and_keeps_sentences_whole() {
        let talk = [("One. Two", 0.0, "A"), ("three.", 4.0, "A"), ("Four.", 7.0, "A"), ("Five.", 7.5, "B")];
        assert_eq!(texts(&talk), ["One. Two three.", "Four.", "Five."]);
        let long = texts(&[(["This sentence has five words."; 100].join(" ").as_str(), 0.0, "A")]);
        assert!(
            long.len() == 5 && long.iter().all(|text| text.ends_with("words.") && text.len() < LONG + 30)
        );
        assert_eq!(texts(&[(["no punctuation"; 200].join(" ").as_str(), 0.0, "A")]).len(), 3);
    }
}
