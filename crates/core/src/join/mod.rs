//! The stage from passes to phrases that are final, in the order spoken.

mod abbreviations;
mod read;
mod seam;
#[cfg(test)]
mod tests;
mod turns;
mod words;

use std::collections::HashMap;

use whisperq_audio::vad::HOP;
use whisperq_protocol::seconds;

use crate::data::{Event, Pass, Phrase, Span};

/// A word may begin this many seconds before its time.
const LEAD_S: f64 = 0.3;

#[derive(Default)]
pub struct Joiner {
    is_live: bool,
    /// One for all channels of a file, or one for each channel of a stream.
    tracks: HashMap<usize, Track>,
}

#[derive(Default)]
struct Track {
    /// Phrases that a later span may still change, or go before.
    open: Vec<Phrase>,
    /// By channel, the end of its last final phrase.
    final_until: HashMap<usize, f64>,
    /// In a stream, the latest event's `until`.
    settled: f64,
}

impl Joiner {
    pub fn new(is_live: bool) -> Self {
        Self { is_live, ..Self::default() }
    }

    pub fn push(&mut self, span: &Span, passes: &[Pass]) -> Event {
        let &Span { channel, closes, .. } = span;
        let until = seconds(span.settled);
        let mut event = Event { skipped: span.skipped.clone(), until, channel, closes, ..Event::default() };
        let mut phrases = read::span(span, passes, &mut event);
        let track = self.tracks.entry(if self.is_live { channel } else { 0 }).or_default();
        if !phrases.is_empty() && span.offset < span.shared_until {
            let mut earlier: Vec<_> = track.open.extract_if(.., |phrase| phrase.channel == channel).collect();
            seam::join(&mut earlier, &mut phrases, seconds(span.offset)..seconds(span.shared_until));
            track.open.extend(earlier);
        }
        track.open.extend(phrases);
        event.phrases = track.settle(until);
        if self.is_live {
            track.settle_words(span, &mut event);
        }
        event
    }
}

impl Track {
    /// Takes out the phrases that end before `until`.
    fn settle(&mut self, until: f64) -> Vec<Phrase> {
        self.open.retain(|phrase| !phrase.words.is_empty());
        // Within a channel the order is that of the text, whatever the times say.
        let mut latest = self.final_until.clone();
        for phrase in &mut self.open {
            let latest = latest.entry(phrase.channel).or_default();
            *latest = phrase.keep_after(*latest);
        }
        while turns::split(&mut self.open, until) {}
        self.open.sort_by(|a, b| a.start.total_cmp(&b.start));
        let count = self.open.iter().take_while(|phrase| phrase.end <= until + 1e-6).count();
        self.final_until.extend(self.open[..count].iter().map(|phrase| (phrase.channel, phrase.end)));
        self.open.drain(..count).collect()
    }

    /// A stream gets words as soon as no later span can change them, and does not wait for whole phrases.
    fn settle_words(&mut self, span: &Span, event: &mut Event) {
        let until = event.until;
        if let Some(open) = self.open.first_mut()
            && let count @ 1.. = open.words.iter().take_while(|word| word.end <= until).count()
            && count < open.words.len()
        {
            let rest = open.split_off(count);
            let settled = std::mem::replace(open, rest);
            self.final_until.insert(span.channel, settled.end);
            event.phrases.push(settled);
        }
        // A stream that is resumed needs the audio of the open phrases again.
        let last_end = self.final_until.get(&span.channel).copied().unwrap_or(0.0);
        let settled = self.open.first().map_or(until, |open| until.min((open.start - LEAD_S).max(last_end)));
        self.settled = self.settled.max(settled);
        event.until = self.settled;
        // The span's samples have been released, and its last frame may be short.
        let length = span.voiced.len() * HOP;
        let voice = span.voice_time(0..length).filter(|_| span.settled + HOP > span.offset + length);
        event.voice_end = voice.map(|voice| voice.end.min(until));
    }
}
