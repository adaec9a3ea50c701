//! Word error rate. Letter case and punctuation do not count, and scripts without spaces are scored
//! by character. Numbers and abbreviations are not normalised, so "Mr." differs from "mister".

/// In percent, over all pairs of a reference and what was heard. `None` without reference words.
pub fn word_error_rate<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Option<f64> {
    let (mut errors, mut total) = (0, 0);
    for (reference, heard) in pairs {
        let reference = words(reference);
        errors += strsim::generic_levenshtein(&reference, &words(heard));
        total += reference.len();
    }
    (total > 0).then(|| 100.0 * errors as f64 / total as f64)
}

fn words(text: &str) -> Vec<String> {
    const UNSPACED: &str =
        r"\x{0E00}-\x{0EFF}\x{1000}-\x{109F}\x{1780}-\x{17FF}\x{3041}-\x{30FA}\x{3400}-\x{9FFF}";
    static WORD: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
        let letter = format!(r"[\pL\pM\pN--[{UNSPACED}]]");
        regex::Regex::new(&format!("[{UNSPACED}]|{letter}+(?:'{letter}+)*")).expect("the pattern is valid")
    });
    WORD.find_iter(&text.to_lowercase().replace('’', "'")).map(|word| word.as_str().to_owned()).collect()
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
