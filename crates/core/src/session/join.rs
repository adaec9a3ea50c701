//! From the passes of one span after another to phrases that are final, in the order spoken.

use std::collections::HashMap;

use std::ops::Range;

use whisperq_audio::vad::HOP;
use whisperq_protocol::language::Language;
use whisperq_protocol::{SkipReason, Skipped, seconds};

use super::{Evidence, Pass, Span, seam, turns};
use crate::quality::{self, text};
use crate::transcript::{Phrase, Style, Word};

/// A word may begin this many seconds before its time.
const LEAD_S: f64 = 0.3;

/// What has become final. It never changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    /// In the order of their starts.
    pub phrases: Vec<Phrase>,
    pub skipped: Vec<Skipped>,
    /// Stretches that are not in the recording's language. `None` is one that no model has.
    pub other_languages: Vec<(Range<f64>, Option<Language>)>,
    pub warnings: Vec<String>,
    /// All audio before this time has been transcribed. For live audio, that is only of `channel`.
    pub until: f64,
    /// That of the span.
    pub channel: usize,
    /// For live audio, where the span's voice ends, if none of it is in a later span.
    pub voice_end: Option<f64>,
    /// The span ends at a commit or at the end of the audio.
    pub closes: bool,
}

#[derive(Default)]
pub struct Joiner {
    style: Style,
    /// A later span may still change these, or go before them.
    open: Vec<Phrase>,
    /// By channel, the end of its last final phrase.
    final_until: HashMap<usize, f64>,
    /// For live audio, the latest event's `until`.
    settled: f64,
}

impl Joiner {
    pub fn new(style: Style) -> Self {
        Self { style, ..Self::default() }
    }

    /// For one live channel: it gives words as soon as no later span can change them, and not whole phrases.
    pub fn push_live(&mut self, span: &Span, passes: &[Pass]) -> Event {
        let mut event = self.push(span, passes);
        let until = event.until;
        if let Some(open) = self.open.first_mut()
            && let count @ 1.. = open.words.iter().take_while(|word| word.end <= until).count()
            && count < open.words.len()
        {
            let rest = open.split_off(count);
            let settled = std::mem::replace(open, rest);
            self.final_until.insert(span.channel, settled.end);
            self.write(vec![settled], &mut event);
        }
        // What is still open would have to be heard again after a break.
        let last_end = self.final_until.get(&span.channel).copied().unwrap_or(0.0);
        let settled = self.open.first().map_or(until, |open| until.min((open.start - LEAD_S).max(last_end)));
        self.settled = self.settled.max(settled);
        event.until = self.settled;
        // The span's samples have been let go, and its last frame may be short.
        let length = span.voiced.len() * HOP;
        let voice = span.voice_time(0..length).filter(|_| span.settled + HOP > span.offset + length);
        event.voice_end = voice.map(|voice| voice.end.min(until));
        event
    }

    pub fn push(&mut self, span: &Span, passes: &[Pass]) -> Event {
        let mut event = Event {
            skipped: span.skipped.clone(),
            until: seconds(span.settled),
            channel: span.channel,
            closes: span.closes,
            ..Event::default()
        };
        let mut phrases: Vec<Phrase> = Vec::new();
        for pass in passes {
            let (read, time) =
                (read(span, pass, &mut event), span.time(pass.range.start)..span.time(pass.range.end));
            // A pass may fill a gap between the segments of an earlier one, whose words were stretched over it.
            let at = phrases.partition_point(|phrase| phrase.segment_start < time.start);
            if !read.is_empty() {
                phrases[..at].iter_mut().for_each(|phrase| phrase.clamp(0.0..time.start));
                phrases[at..].iter_mut().for_each(|phrase| phrase.clamp(time.end..f64::MAX));
            }
            let after = at + read.len();
            phrases.splice(at..at, read);
            [after, at].into_iter().for_each(|at| seam::drop_doubled_word(&mut phrases, at, &span.pauses));
        }
        if !phrases.is_empty() && span.offset < span.shared_until {
            let mut earlier: Vec<_> =
                self.open.extract_if(.., |phrase| phrase.channel == span.channel).collect();
            seam::join(&mut earlier, &mut phrases, seconds(span.offset)..seconds(span.shared_until));
            self.open.extend(earlier);
        }
        self.open.extend(phrases);
        let settled = self.settle(event.until);
        self.write(settled, &mut event);
        event
    }

    fn write(&self, phrases: Vec<Phrase>, event: &mut Event) {
        for mut phrase in phrases {
            let text = phrase.text();
            self.style.apply(&mut phrase);
            if phrase.words.is_empty() {
                let time = phrase.start..phrase.end;
                event.skipped.push(Skipped::new(time, SkipReason::Hesitation, Some(&text), phrase.channel));
            } else {
                event.phrases.push(phrase);
            }
        }
    }

    fn settle(&mut self, until: f64) -> Vec<Phrase> {
        self.open.retain(|phrase| !phrase.words.is_empty());
        // Within a channel the order is that of the text, whatever the times say.
        let mut latest = self.final_until.clone();
        for phrase in &mut self.open {
            let latest = latest.entry(phrase.channel).or_default();
            *latest = phrase.keep_after(*latest);
        }
        while turns::divide(&mut self.open, until) {}
        self.open.sort_by(|a, b| a.start.total_cmp(&b.start));
        let count = self.open.iter().take_while(|phrase| phrase.end <= until + 1e-6).count();
        self.final_until.extend(self.open[..count].iter().map(|phrase| (phrase.channel, phrase.end)));
        self.open.drain(..count).collect()
    }
}

/// A pass's phrases. What is left out of them goes into `event`.
fn read(span: &Span, pass: &Pass, event: &mut Event) -> Vec<Phrase> {
    let mut phrases: Vec<Phrase> =
        pass.hypothesis.segments.iter().map(|segment| Phrase::read(segment, pass, span)).collect();
    let texts: Vec<String> = phrases.iter().map(Phrase::text).collect();
    let doubtful = |time, text: &str| Skipped::new(time, SkipReason::Doubtful, Some(text), span.channel);
    text::remove_markers(&mut phrases);
    if !pass.kept || phrases.iter().all(|phrase| phrase.words.is_empty()) {
        event.skipped.extend(span.voice_time(pass.range.clone()).map(|time| doubtful(time, &texts.concat())));
        return Vec::new();
    }
    let markers = phrases
        .iter()
        .zip(&texts)
        .filter(|(phrase, text)| phrase.words.is_empty() && !text.trim().is_empty());
    event.skipped.extend(markers.map(|(phrase, text)| doubtful(phrase.start..phrase.end, text)));
    phrases.retain(|phrase| !phrase.words.is_empty());
    if pass.hypothesis.decode.is_some_and(|decode| !decode.timestamps) {
        phrases = phrases.into_iter().flat_map(Phrase::sentences).collect();
        // Only the times of tokens can show a rate.
        if span.evidence != Evidence::Assumed && pass.hypothesis.tokens().all(|token| token.time.is_some()) {
            let babble = phrases.extract_if(.., |sentence| text::is_babble(sentence));
            let mut dropped: Vec<Phrase> = babble.collect();
            let words: Vec<&Word> = phrases.iter().flat_map(|phrase| &phrase.words).collect();
            let voice =
                span.voice_time(pass.range.clone()).filter(|voice| voice.end < span.time(pass.range.end));
            if voice.is_some_and(|voice| text::is_afterthought(&words, voice.end)) {
                dropped.extend(phrases.last_mut().map(|last| last.split_off(last.words.len() - 1)));
            }
            event
                .skipped
                .extend(dropped.iter().map(|phrase| doubtful(phrase.start..phrase.end, &phrase.text())));
        }
    }
    let incomplete = quality::is_incomplete(&pass.hypothesis);
    let loops = if span.evidence == Evidence::Assumed {
        Vec::new()
    } else {
        text::remove_loops(&mut phrases, incomplete)
    };
    if incomplete || !loops.is_empty() {
        let time = span.time(pass.range.start);
        event
            .warnings
            .push(format!("the model lost its way in the window at {time:.1} s, so words may be missing"));
    }
    event.skipped.extend(
        loops
            .into_iter()
            .map(|(time, text)| Skipped::new(time, SkipReason::Repetition, Some(&text), span.channel)),
    );
    phrases
}
