//! Word error rate. Letter case and punctuation do not count, and scripts without spaces are scored
//! by character. Numbers and abbreviations are not normalised, so "Mr." differs from "mister".

use std::sync::LazyLock;

use regex::Regex;
use whisperq_core::transcript::is_unspaced;

/// In percent, over all pairs of a reference and a transcript. `None` without reference words.
pub fn word_error_rate<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Option<f64> {
    let mut errors = 0;
    let mut total = 0;
    for (reference, transcript) in pairs {
        let reference = words(reference);
        errors += strsim::generic_levenshtein(&reference, &words(transcript));
        total += reference.len();
    }
    (total > 0).then(|| 100.0 * errors as f64 / total as f64)
}

fn words(text: &str) -> Vec<String> {
    static WORD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\pL\pM\pN]+(?:'[\pL\pM\pN]+)*").expect("the pattern is valid"));
    let apart = |letter: char| if is_unspaced(letter) { format!(" {letter} ") } else { letter.to_string() };
    let text: String = text.to_lowercase().replace('’', "'").chars().map(apart).collect();
    WORD.find_iter(&text).map(|word| word.as_str().to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_pooled_over_normalised_words() {
        assert_eq!(words("'It’s well-known', 你好。OK"), ["it's", "well", "known", "你", "好", "ok"]);
        assert_eq!(word_error_rate([("A B C", "a, x c d."), ("E", "e")].into_iter()), Some(50.0));
        assert_eq!(word_error_rate([("", "a")].into_iter()), None);
    }
}
