//! Text as print has it.

use whisperq_protocol::SkipReason;

use super::route::language;
use super::text::{by_word, pass, span};
use super::*;

const PRINT: Style = Style { script: None, as_print: true, translated: false };

fn written(code: &str, text: &str, style: Style) -> Transcript {
    let mut transcript = Transcript::default();
    let hypothesis = by_word(text, 0.0, 0.3);
    let passes = pass(Hypothesis { language: language(code), ..hypothesis });
    let mut event = Joiner::default().push(&span(0, 0.0..0.0, 999.0), &passes);
    style.apply(&mut event);
    transcript.add(event);
    transcript
}

#[test]
fn hesitations_go_with_their_commas_and_another_languages_words_stay() {
    for (code, spoken, expected) in [
        ("en", "Um, so I, uh, think so. Uh it works, um.", "So I think so. It works."),
        ("en", "It is um fine and uh... done", "It is fine and done"),
        (
            "en",
            "\"Uh, iPhones\" are in the ER. Uh huh, mm-hmm.",
            "\"iPhones\" are in the ER. Uh huh, mm-hmm.",
        ),
        ("de", "Äh, er kommt um acht, ähm, glaube ich.", "Er kommt um acht glaube ich."),
        ("en", "Er kommt um acht.", "Er kommt um acht."),
        ("en", "Um can you help me? Um yes. My um number is um", "Can you help me? Yes. My number is"),
        ("pt", "Eu tenho um carro.", "Eu tenho um carro."),
        (
            "en",
            "Wir treffen uns um acht Uhr vor dem Bahnhof, und er kommt auch mit.",
            "Wir treffen uns um acht Uhr vor dem Bahnhof, und er kommt auch mit.",
        ),
    ] {
        assert_eq!(written(code, spoken, PRINT).text(), expected);
        assert_eq!(written(code, spoken, Style::default()).text(), spoken);
    }
    let alone = written("en", "Um.", PRINT);
    assert!(alone.chunks().is_empty() && alone.skipped()[0].reason == SkipReason::Hesitation);
    assert_eq!(written("de", "Um, twenty", Style { translated: true, ..PRINT }).text(), "20");
}

#[test]
fn numbers_are_digits_where_print_has_them() {
    for (code, spoken, expected) in [
        ("en", "Eight hundred and twenty people, but one of them left.", "820 people, but one of them left."),
        (
            "en",
            "In nineteen eighty-four, a hundred and five paid twenty five thousand.",
            "In 1984, 105 paid 25,000.",
        ),
        ("en", "It is zero three eight, one two.", "It is 0 3 8, 1 2."),
        (
            "en",
            "Twenty five million, or three point five billion, or two million.",
            "25 million, or 3.5 billion, or two million.",
        ),
        (
            "en",
            "The twenty-first and the second, at twenty, five of them.",
            "The 21st and the second, at 20, five of them.",
        ),
        (
            "en",
            "Between two thousand and three thousand, or fifty and five hundred.",
            "Between 2000 and 3000, or 50 and 500.",
        ),
        ("en", "One hundred and two hundred, or two hundred and ten thousand.", "100 and 200, or 210,000."),
        ("en", "One billion two hundred million, or twenty, um, five.", "1,200,000,000, or 20 five."),
        ("de", "Es sind zwischen fünf und zwanzig Leute da.", "Es sind zwischen fünf und 20 Leute da."),
        ("de", "Es waren achthundertzwanzig Leute und eine Katze.", "Es waren 820 Leute und eine Katze."),
        (
            "fr",
            "Un homme a tué dix-sept personnes, soit vingt pour cent.",
            "Un homme a tué 17 personnes, soit 20 pour cent.",
        ),
        ("es", "Tengo treinta y dos años y un perro.", "Tengo 32 años y un perro."),
    ] {
        assert_eq!(written(code, spoken, PRINT).text(), expected);
    }
    for unchanged in [
        "Hundreds of them, a thousand times, several hundred thousand.",
        "A thirty second delay at ten thirty, in nineteen oh five.",
        "No one saw Twelve Monkeys, one one one of them.",
        "One or two, O Lord.",
        "At one point five people left.",
    ] {
        assert_eq!(written("en", unchanged, PRINT).text(), unchanged);
    }
    let words = written("en", "Uh about eight hundred twenty people", PRINT).words();
    let timed: Vec<_> = words.iter().map(|word| (word.word.as_str(), word.start, word.end)).collect();
    assert_eq!(timed, [("About", 0.3, 0.6), ("820", 0.6, 1.5), ("people", 1.5, 1.8)]);
}

#[test]
fn any_run_of_numbers_and_hesitations_gives_words_in_order_that_spell_the_text() {
    let pieces: Vec<&str> = "zero o one nine ten twenty hundred thousand million billion point and a first second oh \
        uh Um, um. (uh) nine, Twenty. ten-one - ' null eins zwanzig komma millionen erste zéro cent virgule mil coma y"
        .split(' ')
        .collect();
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut spoken: Vec<&str> =
            (0..random.usize(1..12)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        spoken.extend(
            ["one", "point"]
                .into_iter()
                .chain(["nine", "eight", "one", "six", "two"].repeat(5))
                .filter(|_| seed < 8),
        );
        let code = ["en", "en", "de", "fr", "es", "pt", "it", "nl"][seed as usize % 8];
        let transcript = written(code, &spoken.join(" "), PRINT);
        let words = transcript.words();
        assert!(words.iter().flat_map(|word| [word.start, word.end]).is_sorted(), "seed {seed}");
        let spelled: Vec<&str> = words.iter().map(|word| word.word.as_str()).collect();
        assert_eq!(spelled.join(" "), transcript.text(), "seed {seed}");
    }
}
