//! Writes the letters that the vocabulary lacks, and for which the model gives its unknown token.

use whisperq_model::TokenId;

use super::model::vocab::{is_cyrillic, is_greek};
use super::search::Emission;

/// What follows the letter yo in the Russian words that begin with it. No word begins with these letters.
const AFTER_YO: [&str; 9] = ["жик", "жиц", "лк", "лоч", "мк", "рш", "рз", "рни", "кну"];

/// The unknown token also stands for quotation marks, dashes and apostrophes, so only its place tells a letter.
pub fn restore(emissions: &mut [Emission], unknown: Option<TokenId>) {
    let mut before = String::new();
    let mut is_quoting = false;
    for at in 0..emissions.len() {
        if Some(emissions[at].token) == unknown {
            let after: String = emissions[at + 1..].iter().take(4).map(|emission| &*emission.text).collect();
            let rest = after.split(|letter: char| !letter.is_alphabetic()).next().unwrap_or_default();
            let is_last = emissions.get(at + 1).is_none_or(|next| Some(next.token) != unknown);
            let letter = match before.chars().next_back().filter(|last| last.is_alphabetic()) {
                None if rest == "ж" || AFTER_YO.iter().any(|stem| rest.starts_with(stem)) => {
                    if before.trim_end().ends_with(|last: char| last.is_alphanumeric() || last == ',') {
                        "ё"
                    } else {
                        "Ё"
                    }
                }
                None => {
                    is_quoting = !rest.is_empty();
                    ""
                }
                Some(_) if rest.is_empty() && is_last && std::mem::take(&mut is_quoting) => "",
                Some(last) if is_greek(last) && last != 'ς' && rest.is_empty() => "ς",
                Some(last) if is_cyrillic(last) && rest.starts_with(['я', 'ю', 'є', 'ї']) => "'",
                Some(last) if is_cyrillic(last) && last.is_lowercase() && last != 'ё' => "ё",
                Some(_) => "",
            };
            emissions[at].text = letter.into();
        }
        before += &emissions[at].text;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unknown_token_is_a_letter_only_where_one_can_stand() {
        for (tokens, expected) in [
            (" δρόμο|?|,| μα|?", " δρόμος, μας"),
            (" |?|жик| жив|?|т| под| |?|лкой| вс|?", " Ёжик живёт под ёлкой всё"),
            (" |?|серый|?| м|?|яч", " серый м'яч"),
            (" |?|δρόμο|?| |?|δρόμο|?|?| rock|?|n", " δρόμο δρόμος rockn"),
        ] {
            let emission = |text: &str| {
                let token = (text != "?").into();
                let text = text.replace('?', "").into();
                Emission { token, text, frame: 0, duration: 1, probability: 1.0 }
            };
            let mut emissions: Vec<Emission> = tokens.split('|').map(emission).collect();
            restore(&mut emissions, Some(0));
            assert_eq!(emissions.iter().map(|emission| &*emission.text).collect::<String>(), expected);
        }
    }
}
