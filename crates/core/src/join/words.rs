//! A segment's tokens as whole words. Tokens split words, and even characters.

use std::ops::Range;
use std::sync::LazyLock;

use icu_segmenter::{WordSegmenter, WordSegmenterBorrowed};
use whisperq_model::{Segment, TokenId};
use whisperq_protocol::{Statistics, samples};

use super::abbreviations::is_abbreviated;
use crate::data::{Evidence, Pass, Phrase, Span, Word, is_spoken, is_unspaced};

/// Speech may begin and end this many seconds beyond what the detector marks.
const LEAD_S: f64 = 0.15;

/// One byte of a token.
struct Byte {
    time: Range<f64>,
    probability: f32,
    /// Set for the token's first byte.
    token: Option<TokenId>,
}

/// Tokens that were not aligned share the segment's time evenly.
pub fn phrase(segment: &Segment, pass: &Pass, span: &Span) -> Phrase {
    let offset = span.time(pass.range.start);
    // The model starts a segment where the music before it starts.
    let range = pass.range.start + samples(segment.start)..pass.range.start + samples(segment.end);
    let extent = match span.voice_time(range).filter(|_| span.evidence == Evidence::Speech) {
        Some(it) => segment.start.max(it.start - offset - LEAD_S)..segment.end.min(it.end - offset + LEAD_S),
        None => segment.start..segment.end,
    };
    let share = |time: &Range<f64>, index: usize, count: usize| {
        let at = |index: usize| time.start + (time.end - time.start) * index as f64 / count as f64;
        at(index)..at(index + 1)
    };
    let mut all_bytes = segment.tokens.iter().enumerate().flat_map(|(index, token)| {
        let time = token.time.clone().unwrap_or(share(&extent, index, segment.tokens.len()));
        (0..token.bytes.len()).map(move |byte| Byte {
            time: share(&time, byte, token.bytes.len()),
            probability: token.probability,
            token: (byte == 0).then_some(token.id),
        })
    });
    let mut text = String::new();
    let mut bytes = Vec::new();
    // A character that the model left unfinished is dropped.
    for chunk in segment.text().utf8_chunks() {
        text += chunk.valid();
        bytes.extend(all_bytes.by_ref().take(chunk.valid().len()));
        all_bytes.by_ref().take(chunk.invalid().len()).for_each(drop);
    }
    let aligned = segment.tokens.iter().all(|token| token.time.is_some());
    let ranges = word_ranges(&text);
    let word = |(index, range): (usize, &Range<usize>)| {
        let own = &text[range.clone()];
        // Alignment gives the pause after a word to its punctuation.
        let length = own.trim_end_matches(|letter| !is_spoken(letter)).len();
        let spoken = &bytes[range.start..if length > 0 { range.start + length } else { range.end }];
        let time = offset + spoken[0].time.start..offset + spoken[spoken.len() - 1].time.end;
        let Range { start, end } = if aligned { without_pauses(time, &span.pauses) } else { time };
        let probability = spoken.iter().map(|byte| byte.probability).sum::<f32>() / spoken.len() as f32;
        let tokens = bytes[range.clone()].iter().filter_map(|it| Some((it.token?, it.probability))).collect();
        let next = ranges.get(index + 1).map(|next| &text[next.clone()]);
        let is_abbreviated = is_abbreviated(own, next, pass.language);
        Word { text: own.to_owned(), start, end, probability, is_abbreviated, tokens }
    };
    let mut window = Statistics::default();
    window.no_speech_prob = pass.hypothesis.no_speech_prob;
    window.compression_ratio = pass.hypothesis.decode.map(|decode| decode.compression_ratio);
    window.temperature = pass.hypothesis.decode.map(|decode| decode.temperature);
    let mut phrase = Phrase {
        channel: span.channel,
        speaker: None,
        start: offset + extent.start,
        end: offset + extent.end,
        words: ranges.iter().enumerate().map(word).collect(),
        segment_start: offset + segment.start,
        language: pass.language,
        window,
    };
    if aligned {
        phrase.fit();
    }
    phrase
}

/// Each word's bytes, which cover the text unless it is blank. Punctuation goes with its word.
fn word_ranges(text: &str) -> Vec<Range<usize>> {
    static SEGMENTER: LazyLock<WordSegmenterBorrowed> =
        LazyLock::new(|| WordSegmenter::new_auto(Default::default()));
    const OPENING: [char; 8] = ['“', '‘', '（', '《', '「', '『', '【', '〈'];
    let mut starts: Vec<usize> = text.match_indices(char::is_whitespace).map(|(at, _)| at).collect();
    if text.contains(is_unspaced) {
        starts.extend(SEGMENTER.segment_str(text).filter_map(|at| {
            let before = text[..at].trim_end_matches(OPENING);
            let after = &text[at..];
            let is_edge = after.starts_with(is_unspaced) || !before.ends_with(|it: char| it.is_ascii());
            (after.starts_with(is_spoken) && is_edge && !before.ends_with(' ')).then_some(before.len())
        }));
    }
    starts.extend([0, text.len()]);
    starts.sort_unstable();
    starts.dedup();
    let has_letters = |range: &Range<usize>| text[range.clone()].contains(is_spoken);
    let mut ranges: Vec<Range<usize>> = Vec::new();
    for range in starts.windows(2).map(|ends| ends[0]..ends[1]) {
        match ranges.last_mut() {
            Some(last) if !has_letters(&range) || !has_letters(last) => last.end = range.end,
            _ => ranges.push(range),
        }
    }
    ranges.retain(|range| !text[range.clone()].trim().is_empty());
    ranges
}

/// Alignment gives every moment to some token. A word keeps the longer side of a pause.
fn without_pauses(mut time: Range<f64>, pauses: &[Range<f64>]) -> Range<f64> {
    for pause in pauses {
        let before = pause.start - time.start;
        let after = time.end - pause.end;
        if pause.start < time.end && time.start < pause.end && before.max(after) > 0.0 {
            time = if after >= before { pause.end..time.end } else { time.start..pause.start };
        }
    }
    time
}
