//! Finals as lines, and in a terminal the partials in one line under them that is rewritten.

use std::io::{self, Write};

use console::{Term, measure_text_width};
use whisperq_protocol::{LiveEvent, LiveEventKind};

use crate::cli::common::terminal::{printable, report};

pub struct Screen {
    out: Term,
    json: bool,
    /// Each channel's partial.
    partials: Vec<String>,
}

impl Screen {
    pub fn new(json: bool, channels: usize) -> Self {
        Self { out: Term::stdout(), json, partials: vec![String::new(); channels] }
    }

    pub fn show(&mut self, event: &LiveEvent) -> io::Result<()> {
        if self.json {
            let mut event = event.clone();
            // Voice prints must not end up in a saved transcript.
            if let LiveEventKind::Final(utterance) = &mut event.kind {
                utterance.speaker_state = None;
            }
            return writeln!(io::stdout(), "{}", serde_json::to_string(&event)?);
        }
        self.clear()?;
        match &event.kind {
            LiveEventKind::Partial { text, channel, .. } => self.set_partial(*channel, text),
            LiveEventKind::Final(utterance) => {
                self.set_partial(utterance.channel, "");
                self.out.write_line(&match &utterance.speaker {
                    Some(speaker) => printable(format!("{speaker}: {}", utterance.text)),
                    None => self.line(utterance.channel, &utterance.text),
                })?;
            }
            LiveEventKind::Skipped { channel, .. } => self.set_partial(*channel, ""),
            LiveEventKind::Done { warnings, .. } => {
                self.partials.clear();
                warnings.iter().for_each(|warning| report(format_args!("whisperq: warning: {warning}")));
            }
            _ => {}
        }
        let shown: Vec<&String> = self.partials.iter().filter(|partial| !partial.is_empty()).collect();
        // A line that wraps could not be rewritten.
        let width = (usize::from(self.out.size().1) / shown.len().max(1)).saturating_sub(2);
        let line: Vec<&str> = shown.iter().map(|partial| tail(partial, width)).collect();
        if self.out.is_term() { self.out.write_str(&line.join("  ")) } else { Ok(()) }
    }

    fn set_partial(&mut self, channel: usize, text: &str) {
        let line = if text.is_empty() { String::new() } else { self.line(channel, text) };
        self.partials.iter_mut().skip(channel).take(1).for_each(|partial| partial.clone_from(&line));
    }

    fn line(&self, channel: usize, text: &str) -> String {
        if self.partials.len() > 1 { format!("[{channel}] {}", printable(text)) } else { printable(text) }
    }

    fn clear(&self) -> io::Result<()> {
        if self.out.is_term() && !self.json { self.out.clear_line() } else { Ok(()) }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = self.clear();
    }
}

/// The longest end of `text` that fits so many columns.
fn tail(text: &str, width: usize) -> &str {
    text.char_indices()
        .map(|(at, _)| &text[at..])
        .find(|tail| measure_text_width(tail) <= width)
        .unwrap_or_default()
}
