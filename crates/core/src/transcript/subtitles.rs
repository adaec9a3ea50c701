//! SRT and WebVTT: when each cue is shown, and how it is written.

use std::collections::BTreeSet;
use std::sync::Arc;

use whisperq_protocol::{SubtitleOptions, Subtitles};

use super::cues::{self, READING_SPEED};
use crate::data::{Phrase, Word};

/// A shorter cue stays up this long, where the next leaves room.
const SHORTEST_S: f64 = 1.0;
/// Two frames of film, so that a viewer sees the change.
const GAP_MS: u64 = 84;
const VTT_HEADER: &str = "WEBVTT\n\n";
const LABEL_END: &str = ": ";
const JOINER: &str = "\u{2060}";

pub struct Cue {
    /// The speaker or the channel.
    label: Option<Arc<str>>,
    /// In milliseconds, as is `end`.
    start: u64,
    end: u64,
    lines: Vec<String>,
}

/// One channel's cues. Each stays up into the silence after it, until it can have been read or
/// another channel's phrase begins.
fn timed(
    phrases: &[Phrase],
    labels: &[Option<Arc<str>>],
    channel: usize,
    options: SubtitleOptions,
    duration: f64,
) -> Vec<Cue> {
    let own: Vec<_> = phrases.iter().zip(labels).filter(|(phrase, _)| phrase.channel == channel).collect();
    let mut divided = Vec::new();
    for turn in own.chunk_by(|a, b| a.1 == b.1) {
        let label = turn[0].1;
        let words: Vec<&Word> = turn.iter().flat_map(|(phrase, _)| &phrase.words).collect();
        // SRT has the label in the first line. A long name does not take all of that.
        let indent = label
            .as_deref()
            .map_or(0, |label| cues::width(label) + LABEL_END.len())
            .min(options.max_columns / 2);
        divided.extend(cues::divide(&words, indent, options).into_iter().map(|lines| (label, lines)));
    }
    let ms = |time: f64| (time * 1000.0 + 1e-6) as u64;
    let mut cues = Vec::<Cue>::new();
    for (index, (label, by_line)) in divided.iter().enumerate() {
        let words = by_line.concat();
        let lines: Vec<String> = by_line.iter().map(|line| cues::line_text(line)).collect();
        let start = ms(words[0].start).max(cues.last().map_or(0, |last| last.end));
        let reading = (cues::width(&lines.join(" ")) as f64 / READING_SPEED).max(SHORTEST_S);
        let later = &phrases[phrases.partition_point(|phrase| phrase.start < words[words.len() - 1].end)..];
        let other = later.first().filter(|next| next.channel != channel);
        let turn = other.map_or(u64::MAX, |next| ms(next.start).saturating_sub(GAP_MS));
        let room = divided
            .get(index + 1)
            .map_or(ms(duration), |(_, next)| ms(next[0][0].start).saturating_sub(GAP_MS));
        let end = ms(words[words.len() - 1].end)
            .max((start + ms(reading)).min(turn))
            .min(start + ms(options.max_seconds))
            .min(room);
        // Readers drop a cue that has no length.
        cues.push(Cue { label: (*label).clone(), start, end: end.max(start + 1), lines });
    }
    cues
}

/// `labels` has one for each phrase.
pub fn cues(
    phrases: &[Phrase],
    labels: &[Option<Arc<str>>],
    options: SubtitleOptions,
    duration: f64,
) -> Vec<Cue> {
    let channels: BTreeSet<usize> = phrases.iter().map(|phrase| phrase.channel).collect();
    let mut cues: Vec<Cue> =
        channels.iter().flat_map(|it| timed(phrases, labels, *it, options, duration)).collect();
    cues.sort_by_key(|cue| cue.start);
    cues
}

pub fn write(cues: &[Cue], format: Subtitles) -> String {
    let mut out = String::from(if format == Subtitles::Vtt { VTT_HEADER } else { "" });
    for (cue, number) in cues.iter().zip(1..) {
        let times = format!("{} --> {}", clock(cue.start), clock(cue.end));
        out += &block(format, number, &times, cue.label.as_deref(), &cue.lines.join("\n"));
    }
    out
}

/// Converts to either format from the other as `write` gives it. From SRT, a label stays part of the text.
pub fn convert_subtitles(text: &str, to: Subtitles) -> String {
    let vtt = text.strip_prefix(VTT_HEADER);
    if vtt.is_some() == (to == Subtitles::Vtt) {
        return text.to_owned();
    }
    let mut out = String::from(if vtt.is_some() { "" } else { VTT_HEADER });
    for (cue, number) in vtt.unwrap_or(text).split_terminator("\n\n").zip(1..) {
        let cue = if vtt.is_some() { cue } else { cue.split_once('\n').map_or("", |(_, rest)| rest) };
        let (times, text) = cue.split_once('\n').unwrap_or((cue, ""));
        let plain = |text: &str| match vtt {
            Some(_) => text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&"),
            None => text.replace(JOINER, ""),
        };
        let voiced = text.strip_prefix("<v ").and_then(|rest| rest.split_once('>'));
        let label = voiced.map(|(label, _)| plain(label.trim_end()));
        out += &block(to, number, times, label.as_deref(), &plain(voiced.map_or(text, |(_, text)| text)));
    }
    out
}

/// One cue as a file has it. `times` may have either format's decimal mark.
fn block(format: Subtitles, number: usize, times: &str, label: Option<&str>, text: &str) -> String {
    if format != Subtitles::Vtt {
        let labelled = label.map_or_else(|| text.to_owned(), |label| format!("{label}{LABEL_END}{text}"));
        return format!("{number}\n{}\n{}\n\n", times.replace('.', ","), without_tags(&labelled));
    }
    let escaped = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    // A line with an arrow would end the cue.
    let voice =
        label.map(|label| format!("<v {}>", escaped(label)).replace("-->", "-- >")).unwrap_or_default();
    let text = escaped(text);
    format!("{}\n{voice}{text}\n\n", times.replace(',', "."))
}

fn clock(ms: u64) -> String {
    format!("{:02}:{:02}:{:02}.{:03}", ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60, ms % 1000)
}

/// SRT has no escapes, yet players obey tags and style codes in it. A word joiner, which is
/// invisible, breaks them up.
fn without_tags(text: &str) -> String {
    let separate = |text: String, mark: &str| text.replace(mark, &format!("{mark}{JOINER}"));
    let text = ["<", "{", "\\"].into_iter().fold(text.to_owned(), separate);
    text.replace("-->", &format!("--{JOINER}>"))
}
