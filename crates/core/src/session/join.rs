//! From the passes of one span after another to phrases that are final, in the order spoken.

use std::collections::HashMap;

use whisperq_engine::Hypothesis;
use whisperq_protocol::seconds;

use super::{Span, seam};
use crate::quality::{self, text};
use crate::transcript::Phrase;

/// What has become final. It never changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    /// In the order of their starts.
    pub phrases: Vec<Phrase>,
    pub warnings: Vec<String>,
    /// All audio before this time has been transcribed.
    pub until: f64,
}

#[derive(Default)]
pub struct Joiner {
    /// A later span may still change these, or go before them.
    open: Vec<Phrase>,
    /// By channel, the end of its last final phrase.
    final_until: HashMap<usize, f64>,
}

impl Joiner {
    pub fn push(&mut self, span: &Span, passes: &[(usize, Hypothesis)]) -> Event {
        let (mut phrases, mut warnings) = (Vec::new(), Vec::new());
        for (from, hypothesis) in passes {
            let (offset, incomplete) = (seconds(span.offset + from), quality::is_incomplete(hypothesis));
            let mut read: Vec<Phrase> =
                hypothesis.segments.iter().map(|segment| Phrase::read(segment, offset, span)).collect();
            text::remove_markers(&mut read);
            if text::remove_loops(&mut read, incomplete) || incomplete {
                warnings.push(format!(
                    "the model lost its way in the window at {offset:.1} s, so words may be missing"
                ));
            }
            phrases.extend(read);
        }
        if !passes.is_empty() && span.offset < span.shared_until {
            let mut earlier: Vec<_> =
                self.open.extract_if(.., |phrase| phrase.channel == span.channel).collect();
            seam::join(&mut earlier, &mut phrases, seconds(span.offset)..seconds(span.shared_until));
            self.open.extend(earlier);
        }
        self.open.extend(phrases);
        let until = seconds(span.settled);
        Event { phrases: self.settle(until), warnings, until }
    }

    fn settle(&mut self, until: f64) -> Vec<Phrase> {
        self.open.retain(|phrase| !phrase.words.is_empty());
        // Within a channel the order is that of the text, whatever the times say.
        let mut latest = self.final_until.clone();
        for phrase in &mut self.open {
            let latest = latest.entry(phrase.channel).or_default();
            *latest = phrase.keep_after(*latest);
        }
        self.open.sort_by(|a, b| a.start.total_cmp(&b.start));
        let count = self.open.iter().take_while(|phrase| phrase.end <= until + 1e-6).count();
        self.final_until.extend(self.open[..count].iter().map(|phrase| (phrase.channel, phrase.end)));
        self.open.drain(..count).collect()
    }
}
