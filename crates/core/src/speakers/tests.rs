//! Conversations of made-up prints, as noisy as real ones.

use std::collections::BTreeSet;

use fastrand::Rng;
use whisperq_protocol::{SpeakerState, Speakers};

use super::live::Tracker;
use super::*;

struct People {
    random: Rng,
    voices: Vec<Vec<f32>>,
}

fn unit(values: Vec<f32>) -> Vec<f32> {
    let length = values.iter().map(|value| value * value).sum::<f32>().sqrt();
    values.iter().map(|value| value / length).collect()
}

fn noise(random: &mut Rng) -> Vec<f32> {
    unit((0..192).map(|_| random.f32() - 0.5).collect())
}

/// `share` of the result's power is from `first`.
fn mixed(first: &[f32], second: &[f32], share: f32) -> Vec<f32> {
    unit(first.iter().zip(second).map(|(a, b)| a * share.sqrt() + b * (1.0 - share).sqrt()).collect())
}

impl People {
    /// Any two have about this `likeness`.
    fn new(seed: u64, count: usize, likeness: f32) -> Self {
        let mut random = Rng::with_seed(seed);
        let line = noise(&mut random);
        Self { voices: (0..count).map(|_| mixed(&line, &noise(&mut random), likeness)).collect(), random }
    }

    /// Three pieces and nine words, in the 4.5 s from `start`.
    fn say(&mut self, person: usize, start: f64) -> (Vec<Piece>, Phrase) {
        let piece = |start: f64| {
            let print = mixed(&self.voices[person], &noise(&mut self.random), 0.55);
            Piece { time: start..start + 1.5, print, alone_s: 1.5, ..Piece::default() }
        };
        ([start, start + 1.5, start + 3.0].map(piece).into(), Phrase::spoken("a b c d e f g h i.", 0, start))
    }

    /// Each turn's label.
    fn diarize(&mut self, order: &[usize], settings: &Settings) -> Vec<String> {
        let said = order.iter().zip(0..).map(|(person, turn)| self.say(*person, 5.5 * f64::from(turn)));
        let (pieces, mut phrases): (Vec<_>, Vec<_>) = said.unzip();
        diarize(&mut phrases, &[(0, pieces.concat())].into(), settings);
        speakers_of(&phrases)
    }
}

fn speakers_of(phrases: &[Phrase]) -> Vec<String> {
    phrases.iter().map(|phrase| phrase.speaker.as_deref().unwrap().to_owned()).collect()
}

fn settings(speakers: Speakers, names: &[&str]) -> Settings {
    let mut options = Options::default();
    options.speakers = Some(speakers);
    options.speaker_names = Some(names.iter().map(|name| (*name).to_owned()).collect());
    Settings::new(&options, false).unwrap()
}

#[test]
fn any_number_of_people_is_counted_and_labelled_in_order_of_first_speech() {
    for (count, likeness, turns) in [(1, 0.0, 30), (2, 0.55, 20), (5, 0.3, 20), (32, 0.1, 200)] {
        let order: Vec<usize> = (0..turns).map(|turn| turn % count).collect();
        let found = People::new(count as u64, count, likeness).diarize(&order, &settings(Speakers::Any, &[]));
        assert_eq!(found, Vec::from_iter(order.iter().map(|person| labels::letters(*person))), "{count}");
    }
    assert_eq!([25, 26, 27].map(labels::letters), ["Z", "AA", "AB"]);
}

#[test]
fn a_person_who_speaks_once_early_in_a_long_recording_is_kept() {
    let order: Vec<usize> = (0..400).map(|turn| if turn == 2 { 2 } else { turn % 2 }).collect();
    let found = People::new(1, 3, 0.2).diarize(&order, &settings(Speakers::Any, &[]));
    assert_eq!(found, Vec::from_iter(order.iter().map(|person| labels::letters(*person))));
}

#[test]
fn speech_that_is_played_again_and_again_adds_no_speaker() {
    let mut people = People::new(5, 2, 0.2);
    let once: Vec<Piece> = (0..6).flat_map(|turn| people.say(turn % 2, 0.0).0).collect();
    let pieces = once.iter().cycle().take(30 * once.len()).cloned().collect();
    assert_eq!(cluster::speakers(&[(0, pieces)].into(), &(1..=32)).len(), 2);
}

#[test]
fn a_given_count_holds_against_the_voices() {
    let order = [0, 1, 2].repeat(8);
    for (likeness, min, max, expected) in
        [(0.1, 1, 2, 2), (0.1, 1, 1, 1), (0.8, 1, 32, 1), (0.8, 3, 3, 3), (0.1, 2, 5, 3)]
    {
        let found =
            People::new(2, 3, likeness).diarize(&order, &settings(Speakers::Between { min, max }, &[]));
        assert_eq!(BTreeSet::from_iter(found).len(), expected, "{likeness} {min} {max}");
    }
}

#[test]
fn known_people_get_their_names_and_nobody_else_does() {
    let mut people = People::new(3, 4, 0.2);
    let mut settings = settings(Speakers::Any, &["Host"]);
    let known = [("A", 1), ("Absent", 3)]
        .map(|(name, person)| Reference::new(name, people.say(person, 0.0).0).unwrap());
    settings.references = known.into();
    assert_eq!(people.diarize(&[0, 1, 2, 1], &settings), ["Host", "A", "C", "A"]);
    assert!(Reference::new("Silent", Vec::new()).is_none());
}

#[test]
fn the_speaker_changes_at_the_end_of_a_sentence_and_a_lone_word_keeps_its_own() {
    let turns = [(0, 0.0..1.1), (1, 1.1..3.0), (0, 3.0..3.5), (1, 3.5..5.0)]
        .map(|(speaker, time)| Turn { speaker, time });
    let phrase = Phrase::spoken("Is it ready? I think so. Good. Send it then", 0, 0.0);
    let (said, unheard) = words::divide(vec![phrase, Phrase::spoken("please.", 0, 9.0)], &turns, 0);
    let said = Vec::from_iter(said.iter().map(|(speaker, phrase)| format!("{speaker}{}", phrase.text())));
    assert_eq!(said, ["0 Is it ready?", "1 I think so.", "0 Good.", "1 Send it then", "1 please."]);
    assert_eq!(unheard, [Turn { speaker: 1, time: 9.0..9.5 }]);
}

#[test]
fn a_known_speaker_who_begins_a_stream_unclearly_gets_the_name_and_nobody_gets_their_letter() {
    for has_print in [false, true] {
        let mut people = People::new(3, 3, 0.0);
        let mut settings = settings(Speakers::Any, &[]);
        settings.references.extend(Reference::new("Ann", people.say(0, 0.0).0));
        let mut tracker = Tracker::new(settings.clone(), None).unwrap();
        let (mut pieces, phrase) = people.say(0, 0.0);
        pieces.truncate(has_print.into());
        for piece in &mut pieces {
            // As from a word that another sound half covers.
            let other = people.say(2, 0.0).0.remove(0).print;
            piece.print.iter_mut().zip(other).for_each(|(own, other)| *own = 0.4 * *own + 0.9 * other);
            piece.alone_s = 0.4;
        }
        assert_eq!(speakers_of(&tracker.label(0, pieces, vec![phrase])), ["A"]);
        for (person, start, expected) in [(0, 60.0, "Ann"), (1, 120.0, "B"), (0, 180.0, "Ann")] {
            tracker = Tracker::new(settings.clone(), Some(&tracker.state())).unwrap();
            let (pieces, phrase) = people.say(person, start);
            assert_eq!(speakers_of(&tracker.label(0, pieces, vec![phrase])), [expected], "{has_print}");
        }
    }
}

#[test]
fn a_stream_keeps_its_labels_through_a_resume_after_every_utterance() {
    let mut people = People::new(4, 4, 0.2);
    let settings = settings(Speakers::Any, &[]);
    let mut state = None;
    for (person, turn) in [0, 1, 0, 2, 1, 3, 0, 2, 3].into_iter().zip(0..) {
        let mut tracker = Tracker::new(settings.clone(), state.as_ref()).unwrap();
        let (pieces, phrase) = people.say(person, 600.0 * f64::from(turn));
        assert_eq!(speakers_of(&tracker.label(0, pieces, vec![phrase])), [labels::letters(person)]);
        state = Some(tracker.state());
    }
    let whole = state.unwrap().0;
    let mut refused = 0;
    for _ in 0..300 {
        let mut damaged = whole.to_vec();
        (0..30).for_each(|_| damaged[people.random.usize(1..whole.len())] = people.random.u8(..));
        let (pieces, phrase) = people.say(0, 0.0);
        match Tracker::new(settings.clone(), Some(&SpeakerState(damaged.into()))) {
            Ok(mut tracker) => assert!(!tracker.label(0, pieces, vec![phrase]).is_empty()),
            Err(_) => refused += 1,
        }
    }
    assert!((30..290).contains(&refused), "{refused}");
}
