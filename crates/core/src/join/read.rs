//! Reads a span's passes as phrases, and applies the rules of `quality::text`. What they drop goes into the event.

use whisperq_protocol::{SkipReason, Skipped};

use super::{seam, words};
use crate::data::{Event, Evidence, Pass, Phrase, Span, Word};
use crate::quality::{self, text};

pub fn span(span: &Span, passes: &[Pass], event: &mut Event) -> Vec<Phrase> {
    let mut phrases: Vec<Phrase> = Vec::new();
    for pass in passes {
        let new = read_pass(span, pass, event);
        let time = span.time(pass.range.start)..span.time(pass.range.end);
        // A pass may fill a gap between the segments of an earlier one, whose words were stretched over it.
        let at = phrases.partition_point(|phrase| phrase.segment_start < time.start);
        if !new.is_empty() {
            phrases[..at].iter_mut().for_each(|phrase| phrase.clamp(0.0..time.start));
            phrases[at..].iter_mut().for_each(|phrase| phrase.clamp(time.end..f64::MAX));
        }
        let after = at + new.len();
        phrases.splice(at..at, new);
        [after, at].into_iter().for_each(|at| seam::drop_doubled_word(&mut phrases, at, &span.pauses));
    }
    phrases
}

fn read_pass(span: &Span, pass: &Pass, event: &mut Event) -> Vec<Phrase> {
    let Pass { hypothesis, range, .. } = pass;
    let mut skip =
        |reason, time, text: &str| event.skipped.push(Skipped::new(time, reason, Some(text), span.channel));
    let mut phrases: Vec<_> = hypothesis.segments.iter().map(|it| words::phrase(it, pass, span)).collect();
    let texts: Vec<String> = phrases.iter().map(Phrase::text).collect();
    let voice = span.voice_time(range.clone());
    phrases.iter_mut().for_each(text::remove_markers);
    if !pass.kept || phrases.iter().all(|phrase| phrase.words.is_empty()) {
        voice.into_iter().for_each(|time| skip(SkipReason::Doubtful, time, &texts.concat()));
        return Vec::new();
    }
    for (marker, text) in phrases.iter().zip(&texts) {
        if marker.words.is_empty() && !text.trim().is_empty() {
            skip(SkipReason::Doubtful, marker.start..marker.end, text);
        }
    }
    phrases.retain(|phrase| !phrase.words.is_empty());
    let drops_text = span.evidence != Evidence::Assumed;
    if hypothesis.decode.is_some_and(|decode| !decode.timestamps) {
        phrases = phrases.into_iter().flat_map(sentences).collect();
        // Only the times of tokens can show a rate.
        if drops_text && hypothesis.tokens().all(|token| token.time.is_some()) {
            let mut dropped: Vec<_> = phrases.extract_if(.., |sentence| text::is_babble(sentence)).collect();
            let words: Vec<&Word> = phrases.iter().flat_map(|phrase| &phrase.words).collect();
            if voice.is_some_and(|it| it.end < span.time(range.end) && text::has_extra_word(&words, it.end)) {
                dropped.extend(phrases.last_mut().map(|last| last.split_off(last.words.len() - 1)));
            }
            dropped.iter().for_each(|it| skip(SkipReason::Doubtful, it.start..it.end, &it.text()));
        }
    }
    let incomplete = quality::is_incomplete(hypothesis);
    let loops = if drops_text { text::remove_loops(&mut phrases, incomplete) } else { Vec::new() };
    if incomplete || !loops.is_empty() {
        let time = span.time(range.start);
        let warning = format!("the model lost its way in the window at {time:.1} s, so words may be missing");
        event.warnings.push(warning);
    }
    loops.iter().for_each(|words| skip(SkipReason::Repetition, words.start..words.end, &words.text));
    phrases
}

/// Divides text without timestamps, which is one segment however long. Sentences of over ten seconds end at a comma or
/// a pause.
fn sentences(mut phrase: Phrase) -> Vec<Phrase> {
    let ends = |phrase: &Phrase| {
        phrase.words.windows(2).position(|pair| {
            let is_clause = pair[0].text.ends_with([',', '，']) || pair[1].start - pair[0].end > 0.3;
            pair[0].ends_sentence() || (is_clause && pair[0].end - phrase.start > 10.0)
        })
    };
    let mut sentences = Vec::new();
    while let Some(last) = ends(&phrase) {
        let rest = phrase.split_off(last + 1);
        sentences.push(std::mem::replace(&mut phrase, rest));
    }
    sentences.push(phrase);
    sentences
}
