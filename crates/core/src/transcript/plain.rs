//! A reply as plain text to read, and its turns as RTTM.

use whisperq_protocol::{Chunk, Reply, Turn};

use super::append;
use crate::speakers::channel_name;

/// A paragraph for each turn, or for each of the reply's own paragraphs, with its label. `None` if the reply has neither.
pub fn paragraphs_text(reply: &Reply) -> Option<String> {
    let label =
        |chunk: &Chunk| chunk.speaker.clone().or_else(|| Some(channel_name(&[], chunk.channel?).to_string()));
    let turn = |chunks: &[Chunk]| {
        let mut text = String::new();
        chunks.iter().for_each(|chunk| drop(append(&mut text, &chunk.text)));
        Some((Some(label(&chunks[0])?), text))
    };
    let paragraphs: Vec<(Option<String>, String)> = match &reply.paragraphs {
        Some(own) => {
            own.iter().map(|paragraph| (paragraph.speaker.clone(), paragraph.text.clone())).collect()
        }
        None => reply.chunks.chunk_by(|a, b| label(a) == label(b)).map(turn).collect::<Option<_>>()?,
    };
    let labelled = |(label, text): (Option<String>, String)| {
        label.map(|label| format!("{label}: {text}")).unwrap_or(text)
    };
    (!paragraphs.is_empty()).then(|| Vec::from_iter(paragraphs.into_iter().map(labelled)).join("\n\n"))
}

/// Spaces separate RTTM's fields, so those in a name become underscores.
pub fn rttm(turns: &[Turn], recording: &str) -> String {
    let field = |text: &str| text.replace(|letter: char| letter.is_whitespace() || letter.is_control(), "_");
    let line = |Turn { speaker, start, end, .. }: &Turn| {
        format!(
            "SPEAKER {} 1 {start:.3} {:.3} <NA> <NA> {} <NA> <NA>\n",
            field(recording),
            end - start,
            field(speaker)
        )
    };
    turns.iter().map(line).collect()
}
