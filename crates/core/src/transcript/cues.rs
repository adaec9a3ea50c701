//! Divides one speaker's words into cues, and a cue into lines, where a reader would break them.
//!
//! Each possible cue and line has a cost, and the division with the least total is taken.

use whisperq_protocol::SubtitleOptions;

use crate::data::Word;

/// Characters a second that viewers can follow.
pub const READING_SPEED: f64 = 20.0;
/// No cue stays up through a pause of this many seconds.
const PAUSE_S: f64 = 1.5;
const MAX_WORDS: usize = 120;

// The costs of a cue, and of a break at its end.
const CUE: f64 = 10.0;
const BREAK_AT_CLAUSE: f64 = 4.0;
const BREAK_BEFORE_CONJUNCTION: f64 = 10.0;
const BREAK_ELSEWHERE: f64 = 18.0;
const BREAK_AFTER_ARTICLE: f64 = 30.0;
/// The cost of a sentence's end inside a cue.
const RUN_ON: f64 = 9.0;
/// The cost of a word that is separated from the rest of its sentence.
const ORPHAN: f64 = 40.0;

/// In English, German, Spanish and French. A line begins well with a conjunction, and ends badly with either kind.
const CONJUNCTIONS: &str =
    "and but or because that which who when while if und aber oder weil dass y pero porque que et mais qui";
const ARTICLES: &str = "the a an of to in on at for with my your his their der die das ein eine el la los las un una le les une de du";

struct Measured<'a> {
    word: &'a Word,
    /// Columns with and without the space before it.
    width: usize,
    bare: usize,
    ends_sentence: bool,
    /// The cost of a break after the word.
    cost: f64,
}

/// Each cue's words, by line. A cue's first line leaves room for `indent` columns.
pub fn divide<'a>(words: &[&'a Word], indent: usize, options: SubtitleOptions) -> Vec<Vec<Vec<&'a Word>>> {
    let measured: Vec<Measured> =
        (0..words.len()).map(|at| measure(words[at], words.get(at + 1).copied())).collect();
    let cost = |first: usize, end: usize| {
        let cue = &measured[first..end];
        let last = &measured[end - 1];
        let fits = last.word.end - cue[0].word.start <= options.max_seconds
            && cue.windows(2).all(|pair| pair[1].word.start - pair[0].word.end < PAUSE_S)
            && min_lines(cue, indent, options.max_columns) <= options.max_lines;
        let opens_sentence = first == 0 || measured[first - 1].ends_sentence;
        let orphans = usize::from(cue[0].ends_sentence && !opens_sentence)
            + usize::from(!last.ends_sentence && (cue.len() == 1 || cue[cue.len() - 2].ends_sentence));
        let run_ons = cue[..cue.len() - 1].iter().filter(|word| word.ends_sentence).count();
        let shown =
            words.get(end).map_or(f64::MAX, |next| next.start - cue[0].word.start).min(options.max_seconds);
        let excess_speed = (line_width(cue) as f64 / shown.max(0.1) - READING_SPEED).max(0.0);
        let total = CUE + last.cost + RUN_ON * run_ons as f64 + ORPHAN * orphans as f64 + 2.0 * excess_speed;
        (fits || cue.len() == 1).then_some(total)
    };
    cheapest(words.len(), cost).into_iter().map(|cue| lines(&measured[cue], indent, options)).collect()
}

/// As few lines as hold the cue, of like width.
fn lines<'a>(cue: &[Measured<'a>], indent: usize, options: SubtitleOptions) -> Vec<Vec<&'a Word>> {
    const LINE: f64 = 1e6;
    let even = (indent + line_width(cue)) as f64 / min_lines(cue, indent, options.max_columns) as f64;
    let cost = |first: usize, end: usize| {
        let line = &cue[first..end];
        let width = line_width(line) + if first == 0 { indent } else { 0 };
        let alone = if line.len() == 1 { ORPHAN } else { 0.0 };
        (width <= options.max_columns || line.len() == 1)
            .then(|| LINE + cue[end - 1].cost + alone + (width as f64 - even).powi(2) / 16.0)
    };
    let lines = cheapest(cue.len(), cost).into_iter();
    lines.map(|line| cue[line].iter().map(|word| word.word).collect()).collect()
}

/// `cost` is `None` for a part that is too long, but never for one of a single word.
fn cheapest(count: usize, cost: impl Fn(usize, usize) -> Option<f64>) -> Vec<std::ops::Range<usize>> {
    // For each number of words, the least cost of dividing them and the start of the last part.
    let mut best = vec![(0.0, 0)];
    for end in 1..=count {
        let starts = (0..end).rev().take(MAX_WORDS);
        let parts = starts.map_while(|first| Some((best[first].0 + cost(first, end)?, first)));
        best.push(parts.min_by(|a: &(f64, usize), b| a.0.total_cmp(&b.0)).unwrap_or((0.0, end - 1)));
    }
    let ends = std::iter::successors(Some(count), |end| Some(best[*end].1)).take_while(|end| *end > 0);
    let mut parts: Vec<_> = ends.map(|end| best[end].1..end).collect();
    parts.reverse();
    parts
}

fn measure<'a>(word: &'a Word, next: Option<&Word>) -> Measured<'a> {
    let is_among = |list: &str, word: &Word| list.split(' ').any(|known| known == word.key());
    let ends_sentence = word.ends_sentence() || next.is_none_or(|next| next.start - word.end >= PAUSE_S);
    let cost = match next {
        // A speaker may pause after an initial or an ordinal, but a reader must not.
        Some(_) if !ends_sentence && word.is_abbreviated => ORPHAN,
        Some(next) if !ends_sentence => {
            let by_text = if word.text.ends_with([',', ';', ':', '–', '—', '，', '、', '；', '،']) {
                BREAK_AT_CLAUSE
            } else if is_among(ARTICLES, word) || is_among(CONJUNCTIONS, word) {
                BREAK_AFTER_ARTICLE
            } else if is_among(CONJUNCTIONS, next) {
                BREAK_BEFORE_CONJUNCTION
            } else {
                BREAK_ELSEWHERE
            };
            // A speaker's pause marks a clause too.
            by_text * (1.0 - 1.5 * (next.start - word.end)).max(0.25)
        }
        _ => 0.0,
    };
    let bare = width(&line_text(&[word]));
    Measured { word, width: bare + usize::from(word.text.starts_with(is_blank)), bare, ends_sentence, cost }
}

fn min_lines(words: &[Measured], indent: usize, columns: usize) -> usize {
    let mut lines = 0;
    let mut used = 0;
    for word in words {
        let fits = lines > 0 && used + word.width <= columns;
        used = match (fits, lines) {
            (true, _) => used + word.width,
            (false, 0) => indent + word.bare,
            (false, _) => word.bare,
        };
        lines += usize::from(!fits);
    }
    lines
}

fn line_width(words: &[Measured]) -> usize {
    words[0].bare + words[1..].iter().map(|word| word.width).sum::<usize>()
}

pub fn line_text(words: &[&Word]) -> String {
    let text: String = words.iter().map(|word| word.text.as_str()).collect();
    text.split(is_blank).filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
}

fn is_blank(letter: char) -> bool {
    letter.is_whitespace() || letter.is_control()
}

/// The width in columns, of which a Chinese, Japanese or Korean character takes two.
pub fn width(text: &str) -> usize {
    text.chars().map(|letter| if letter >= '\u{2e80}' { 2 } else { 1 }).sum()
}
