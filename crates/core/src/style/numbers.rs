//! Writes numbers as print does. `text2num` reads them, and this decides which are better left as words.

use std::borrow::Cow;
use std::ops::Range;

use text2num::{Occurence, find_numbers, get_interpreter_for, text2digits};
use whisperq_protocol::language::Language;

use crate::data::{Parts, Word};

/// A number that stands alone stays a word below this value.
const MIN_AS_DIGITS: f64 = 10.0;
/// So many numbers in a row are a count, a code or a telephone number, and are digits however small.
const SERIES: usize = 3;
/// A pause of this many seconds separates two numbers.
const PAUSE_S: f64 = 0.6;
/// `text2num`'s sums overflow on more digits, and only decimals have so many words.
const MAX_WORDS: usize = 18;

/// Within a number, one of `AND` stands only after a word such as "hundred".
const AND: [&str; 4] = ["and", "und", "en", "og"];
const AND_AFTER_TENS: [&str; 3] = ["y", "e", "et"];
const BETWEEN: [&str; 4] = ["between", "zwischen", "tussen", "mellem"];

struct Token {
    lower: String,
    is_separated: bool,
}

impl text2num::Token for &Token {
    fn text(&self) -> Cow<'_, str> {
        self.lower.as_str().into()
    }

    fn text_lowercase(&self) -> Cow<'_, str> {
        self.text()
    }

    fn nt_separated(&self, _: &Self) -> bool {
        self.is_separated
    }
}

struct Reader<'a> {
    words: &'a [Word],
    tokens: Vec<Token>,
    interpreter: text2num::Language,
    is_english: bool,
}

/// Words, and the digits that stand for them.
type Replacement = (Range<usize>, String);

pub fn write_as_digits(words: &mut Vec<Word>, language: Language) {
    let Some(interpreter) = get_interpreter_for(language.code()) else { return };
    let mut run = 0;
    let token = |at: usize| {
        let Parts { opening, letters, .. } = words[at].parts();
        let lower = letters.to_lowercase();
        run = if text2digits(&lower, &interpreter).is_ok() { run + 1 } else { 0 };
        let is_separated = words[..at].last().is_some_and(|before| {
            !before.parts().closing.is_empty()
                || !opening.trim().is_empty()
                || words[at].start - before.end > PAUSE_S
        });
        Token { lower, is_separated: is_separated || (run > 0 && run % MAX_WORDS == 0) }
    };
    let tokens = (0..words.len()).map(token).collect();
    let mut reader = Reader { words, tokens, interpreter, is_english: language == Language::ENGLISH };
    (1..words.len()).for_each(|at| reader.tokens[at].is_separated |= reader.joins_two_numbers(at));
    let found = reader.find(0..words.len()).into_iter();
    let mut numbers: Vec<Occurence> = found.flat_map(|number| reader.without_leading_zeros(number)).collect();
    // As in "a thousand times".
    numbers.retain(|number| number.end - number.start > 1 || reader.scale(number.start).is_none());
    let is_next = |a: &Occurence, b: &Occurence| a.end == b.start && !words[a.end - 1].ends_sentence();
    let replacements: Vec<Replacement> = numbers.chunk_by(is_next).flat_map(|row| reader.row(row)).collect();
    for (range, digits) in replacements.into_iter().rev() {
        let merged = Word::merged(&words[range.clone()].iter().collect::<Vec<_>>());
        let opening = words[range.start].parts().opening;
        let closing = words[range.end - 1].parts().closing;
        // An ordinal's full stop and the sentence's are one.
        let is_abbreviated = digits.ends_with('.') && closing.is_empty();
        let digits = if closing.starts_with('.') { digits.trim_end_matches('.') } else { &digits };
        let text = format!("{opening}{digits}{closing}");
        words.splice(range, [Word { text, is_abbreviated, ..merged }]);
    }
}

impl Reader<'_> {
    fn find(&self, range: Range<usize>) -> Vec<Occurence> {
        let found = find_numbers(self.tokens[range.clone()].iter(), &self.interpreter, 0.0).into_iter();
        found.map(|it| Occurence { start: range.start + it.start, end: range.start + it.end, ..it }).collect()
    }

    /// Whether the word at `at` is the "and" of a range or a pair. `text2num` reads any as in "a hundred and one".
    fn joins_two_numbers(&self, at: usize) -> bool {
        let word = self.tokens[at].lower.as_str();
        if !AND.contains(&word) && !AND_AFTER_TENS.contains(&word) {
            return false;
        }
        let scale = self.scale(at - 1);
        let is_number = |at: &usize| text2digits(&self.tokens[*at].lower, &self.interpreter).is_ok();
        let before = (0..at).rev().find(|at| !is_number(at) && self.tokens[*at].lower != "a");
        let is_range = before.is_some_and(|at| BETWEEN.contains(&self.tokens[at].lower.as_str()));
        let mut after = (at + 1..self.tokens.len()).take_while(is_number);
        (AND.contains(&word) && (scale.is_none() || is_range))
            || (scale.is_some() && after.any(|at| self.scale(at) == scale))
    }

    /// `text2num` reads "zero three eight" as 03 and 8.
    fn without_leading_zeros(&self, number: Occurence) -> Vec<Occurence> {
        let zeros = number.text.bytes().take_while(|digit| *digit == b'0').count();
        let rest = number.start + zeros;
        if zeros == 0 || rest > number.end || number.text.contains(['.', ',']) {
            return vec![number];
        }
        (number.start..rest).flat_map(|at| self.find(at..at + 1)).chain(self.find(rest..number.end)).collect()
    }

    /// The replacements for numbers with no word between them.
    fn row(&self, numbers: &[Occurence]) -> Vec<Replacement> {
        match numbers {
            // A year or a time of day. Only the first can be told from two numbers.
            [first, second] if self.is_english && !self.tokens[second.start].is_separated => {
                let is_year = (11.0..=20.0).contains(&first.value)
                    && (10.0..100.0).contains(&second.value)
                    && (first.value >= 13.0 || second.value >= 60.0)
                    && numbers.iter().all(|it| it.text.len() == 2 && self.digits(it, true).is_some());
                let year = (first.start..second.end, format!("{}{}", first.text, second.text));
                Vec::from_iter(is_year.then_some(year))
            }
            _ => {
                // A stammer is no series.
                let is_series =
                    numbers.len() >= SERIES && numbers.iter().any(|it| it.text != numbers[0].text);
                numbers.iter().filter_map(|number| self.digits(number, is_series)).collect()
            }
        }
    }

    fn digits(&self, number: &Occurence, is_in_series: bool) -> Option<Replacement> {
        let Occurence { start, end, .. } = *number;
        let word = |at: usize| self.tokens[at].lower.as_str();
        let last = word(end - 1);
        let before = start.checked_sub(1).filter(|_| !self.tokens[start].is_separated);
        let is_name = before.is_some() && self.words[start].parts().letters.starts_with(char::is_uppercase);
        // "Hundreds", "two thirds", and "a thirty second delay".
        let is_ambiguous = self.is_english
            && (last.ends_with('s') || last.ends_with("second") || (last == "o" && !is_in_series));
        // "At one point five people left."
        let is_idiom =
            before.is_some_and(|at| word(at) == "at") && word(start) == "one" && number.text.contains('.');
        let is_fraction = number.text.contains('/');
        if is_name || is_ambiguous || is_idiom || is_fraction {
            return None;
        }
        // "25 million" is easier to read than its zeros.
        let is_large = |at: usize| self.scale(at).is_some_and(|zeros| zeros >= 6);
        if is_large(end - 1) && !(start..end - 1).any(is_large) {
            let count = self.find(start..end - 1).pop()?;
            let has_count = count.end - start > 1 || self.scale(start).is_none();
            return self.digits(&count, false).filter(|_| has_count);
        }
        let is_small = number.value < MIN_AS_DIGITS && number.value.fract() == 0.0;
        if (is_small && !is_in_series) || (number.is_ordinal && number.value <= MIN_AS_DIGITS) {
            return None;
        }
        if !self.is_english {
            return Some((start..end, number.text.clone()));
        }
        let first = match before.filter(|_| self.scale(start).is_some()) {
            Some(at) if word(at) == "a" => at,
            // Such as "several hundred thousand".
            Some(_) => return None,
            None => start,
        };
        // "Nineteen oh five" is no 19.
        let goes_on = self.tokens.get(end).is_some_and(|next| next.lower == "oh" && !next.is_separated);
        (!goes_on).then(|| (first..end, grouped(&number.text)))
    }

    /// The zeros of a word such as "hundred" or "million".
    fn scale(&self, at: usize) -> Option<usize> {
        let digits = text2digits(&self.tokens[at].lower, &self.interpreter).ok()?;
        let zeros = digits.trim_end_matches(|letter: char| !letter.is_ascii_digit()).strip_prefix('1')?;
        (zeros.len() >= 2 && zeros.bytes().all(|digit| digit == b'0')).then_some(zeros.len())
    }
}

/// The number with commas between the thousands, but for four digits, which may be a year.
fn grouped(number: &str) -> String {
    let whole = number.bytes().take_while(u8::is_ascii_digit).count();
    let mut text = number.to_owned();
    if whole > 4 {
        (1..whole).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
    }
    text
}
