//! Writes the letters that the vocabulary lacks, and for which the model gives its unknown token.

use super::search::Emission;
use crate::TokenId;

fn is_greek(letter: char) -> bool {
    ('\u{370}'..='\u{3ff}').contains(&letter)
}

fn is_cyrillic(letter: char) -> bool {
    ('\u{400}'..='\u{4ff}').contains(&letter)
}

/// The token also stands for quotation marks and dashes, so only its place tells a letter: a final sigma ends a Greek
/// word, and a capital yo begins a Cyrillic one.
pub fn restore(emissions: &mut [Emission], unknown: Option<TokenId>) {
    for at in (0..emissions.len()).filter(|at| Some(emissions[*at].token) == unknown).collect::<Vec<_>>() {
        let letters =
            |emissions: &[Emission]| emissions.iter().map(|emission| &*emission.text).collect::<String>();
        let (before, after) = (letters(&emissions[at.saturating_sub(2)..at]), letters(&emissions[at + 1..]));
        let letter = match (before.chars().next_back(), after.chars().next()) {
            (Some(last), next) if is_greek(last) && !next.is_some_and(char::is_alphabetic) => "ς",
            (None | Some(' '), Some(next)) if is_cyrillic(next) && next.is_lowercase() => "Ё",
            _ => continue,
        };
        emissions[at].text = letter.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unknown_token_is_a_letter_only_where_one_can_stand() {
        for (tokens, expected) in [
            (" δρόμο|?|,| μα|?", " δρόμος, μας"),
            (" |?|жик| |?|Правда|?", " Ёжик Правда"),
            (" |?|δρό|?|μο| rock|?|n", " δρόμο rockn"),
        ] {
            let emission = |text: &str| {
                let (token, text) = ((text != "?").into(), text.replace('?', "").into());
                Emission { token, text, frame: 0, duration: 1, probability: 1.0 }
            };
            let mut emissions: Vec<Emission> = tokens.split('|').map(emission).collect();
            restore(&mut emissions, Some(0));
            assert_eq!(emissions.iter().map(|emission| &*emission.text).collect::<String>(), expected);
        }
    }
}
