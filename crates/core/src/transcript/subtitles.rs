//! SRT and WebVTT, in cues of at most two lines and seven seconds.

use std::fmt::Write;

use super::words::{Phrase, Word};
use whisperq_protocol::Subtitles;

/// In columns, of which a Chinese, Japanese or Korean character takes two.
const LINE: usize = 42;
const LONGEST_S: f64 = 7.0;
/// A shorter cue stays up this long, where the next leaves room.
const SHORTEST_MS: u64 = 1000;
const PAUSE_S: f64 = 1.0;

struct Cue {
    channel: usize,
    start: u64,
    end: u64,
    lines: Vec<String>,
}

pub fn write(phrases: &[Phrase], format: Subtitles, split: bool, duration: f64) -> String {
    let ms = |time: f64| (time * 1000.0 + 1e-6) as u64;
    let mut cues = Vec::new();
    for phrase in phrases {
        cues.extend(divide(&phrase.words).into_iter().map(|words| Cue {
            channel: phrase.channel,
            start: ms(words[0].start),
            end: ms(words[words.len() - 1].end),
            lines: lines(words),
        }));
    }
    cues.sort_by_key(|cue| cue.start);
    for index in 0..cues.len() {
        let (cue, later) = cues[index..].split_first_mut().expect("the index is within the cues");
        let next = later.iter_mut().find(|next| next.channel == cue.channel);
        let room = next.as_ref().map_or(ms(duration), |next| next.start);
        // Readers drop a cue that has no length.
        cue.end =
            cue.end.clamp(cue.start + SHORTEST_MS, cue.start + ms(LONGEST_S)).min(room).max(cue.start + 1);
        next.into_iter().for_each(|next| next.start = next.start.max(cue.end));
    }

    let mut out = String::from(if format == Subtitles::Vtt { "WEBVTT\n\n" } else { "" });
    for (cue, number) in cues.iter().zip(1..) {
        let text = cue.lines.join("\n");
        let _ = if format == Subtitles::Vtt {
            let voice = if split { format!("<v Channel {}>", cue.channel) } else { String::new() };
            let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            writeln!(out, "{} --> {}\n{voice}{text}\n", clock(cue.start, '.'), clock(cue.end, '.'))
        } else {
            writeln!(
                out,
                "{number}\n{} --> {}\n{}\n",
                clock(cue.start, ','),
                clock(cue.end, ','),
                defused(&text)
            )
        };
    }
    out
}

/// Splits until every part fits a cue: at a pause, or else near the middle and best after punctuation.
fn divide(words: &[Word]) -> Vec<&[Word]> {
    let gap = |at: usize| words[at].start - words[at - 1].end;
    let fits = || {
        words[words.len() - 1].end - words[0].start <= LONGEST_S
            && (1..words.len()).all(|at| gap(at) < PAUSE_S)
            && lines(words).iter().all(|line| width(line) <= LINE)
    };
    let merit = |at: &usize| {
        let punctuated = !words[at - 1].text.ends_with(char::is_alphanumeric);
        gap(*at) + 0.25 * f64::from(u8::from(punctuated)) - (*at as f64 / words.len() as f64 - 0.5).abs()
    };
    match (1..words.len()).max_by(|a, b| merit(a).total_cmp(&merit(b))) {
        Some(at) if !fits() => [divide(&words[..at]), divide(&words[at..])].concat(),
        _ => Vec::from_iter((!words.is_empty()).then_some(words)),
    }
}

/// One line, or the two that are most alike in width.
fn lines(words: &[Word]) -> Vec<String> {
    let line = |words: &[Word]| {
        let text: String = words.iter().map(|word| word.text.as_str()).collect();
        let parts = text.split(|letter: char| letter.is_whitespace() || letter.is_control());
        parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
    };
    let whole = line(words);
    let halves = (1..words.len())
        .filter(|_| width(&whole) > LINE)
        .map(|at| vec![line(&words[..at]), line(&words[at..])]);
    halves.min_by_key(|halves| width(&halves[0]).max(width(&halves[1]))).unwrap_or(vec![whole])
}

fn width(text: &str) -> usize {
    text.chars().map(|letter| if letter >= '\u{2e80}' { 2 } else { 1 }).sum()
}

fn clock(ms: u64, point: char) -> String {
    format!("{:02}:{:02}:{:02}{point}{:03}", ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60, ms % 1000)
}

/// SRT has no escapes, yet players obey tags and style codes in it. A word joiner, which is
/// invisible, breaks them up.
fn defused(text: &str) -> String {
    const JOINER: &str = "\u{2060}";
    let text = ["<", "{", "\\"]
        .iter()
        .fold(text.to_owned(), |text, mark| text.replace(mark, &format!("{mark}{JOINER}")));
    text.replace("-->", &format!("--{JOINER}>"))
}
