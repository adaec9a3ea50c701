//! Several stages together, and whole sessions against a scripted model.

mod cut;
mod live;
mod opinion;
mod route;
mod style;
mod text;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};

use whisperq_model::{Segment, Token};
use whisperq_protocol::{SAMPLE_RATE, seconds};

use super::*;
use crate::cut::Cutting;
use crate::data::{Pass, Span};
use crate::plan::{BACKLOG, MAX_HELD_SAMPLES};
use crate::transcript::Transcript;

const CUTTING: Cutting = Cutting { window: 30 * SAMPLE_RATE, split: false, overlap: true };

const LIVE: Endpointing = Endpointing { pause: SAMPLE_RATE / 2, cuts: true };

fn silero() -> Detection {
    static SILERO: LazyLock<Detection> = LazyLock::new(|| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/voice-model");
        let path = String::from_utf8(std::process::Command::new(script).output().unwrap().stdout).unwrap();
        Detection::Silero(
            whisperq_audio::silero::Silero::read(&std::fs::read(path.trim()).unwrap()).unwrap().into(),
        )
    });
    SILERO.clone()
}

fn speech() -> Vec<f32> {
    static SPEECH: LazyLock<Vec<f32>> = LazyLock::new(|| {
        whisperq_audio::samples(&include_bytes!("../../../../../tests/fixtures/kitchen.opus")[..]).unwrap()
    });
    SPEECH.clone()
}

fn settings(cutting: Cutting, languages: &[Language], ahead: usize) -> Settings {
    let template = Window { languages: languages.to_vec(), ..Window::plain(Vec::new()) };
    let writes = Language::all().collect();
    let given = template.language();
    let (name, prompt, warnings) = Default::default();
    Settings {
        routes: Routes {
            all: vec![Route { template, name, detects: true, takes_prefix: true, writes, prompt, warnings }],
            given,
            has_more: false,
        },
        detection: Detection::Signal,
        cutting,
        mixed: false,
        style: Style::default(),
        finds_voices: false,
        ahead,
    }
}

fn fingerprint(window: &Window) -> u64 {
    let mut hasher = DefaultHasher::new();
    (window.samples.len(), &window.languages, window.align).hash(&mut hasher);
    window.samples.iter().step_by(97).for_each(|sample| sample.to_bits().hash(&mut hasher));
    hasher.finish()
}

fn words(language: Language, count: usize, end: f64, random: &mut fastrand::Rng) -> Hypothesis {
    let token = |_| Token {
        id: random.u32(..),
        bytes: format!(" w{}", random.u16(..)).into(),
        probability: 0.9,
        ..Token::default()
    };
    Hypothesis::new(0, language, vec![Segment { start: 0.0, end, tokens: (0..count).map(token).collect() }])
}

/// By chance it says nothing, says too little, stops early or takes another language, but always the
/// same for the same window.
fn erratic(window: &Window) -> Hypothesis {
    let mut random = fastrand::Rng::with_seed(fingerprint(window));
    let language = window.language().or(Language::all().nth(random.usize(..2))).unwrap();
    let resume_at = (random.u8(..5) == 0 && window.seconds() > 2.0).then_some(window.samples.len() / 2);
    let end = resume_at.map_or(window.seconds(), seconds);
    let count = (random.choice([0.0, 0.5, 4.0, 4.0]).unwrap() * end) as usize;
    Hypothesis { resume_at, language_probability: random.f32(), ..words(language, count, end, &mut random) }
}

#[derive(Debug, Default, PartialEq)]
struct Run {
    windows: Vec<u64>,
    events: Vec<Event>,
    language: Option<Language>,
}

/// Pushes at most `most` samples at a time. An `eager` source does not wait for `NeedAudio`.
fn run(
    mut session: Session,
    channels: &[Vec<f32>],
    most: usize,
    eager: bool,
    random: &mut fastrand::Rng,
) -> Run {
    let mut run = Run::default();
    let mut running = Vec::new();
    let mut at = 0;
    loop {
        let wants_audio = match session.poll() {
            Some(Action::Submit(id, window)) => {
                run.windows.push(fingerprint(&window));
                running.push((id, window));
                continue;
            }
            Some(Action::Emit(event)) => {
                run.events.push(event);
                continue;
            }
            Some(Action::Done) => break,
            action => action.is_some() || (eager && at < channels[0].len()),
        };
        if !wants_audio || (!running.is_empty() && random.bool()) {
            assert!(!running.is_empty(), "the session is stuck");
            let (id, window) = running.swap_remove(random.usize(..running.len()));
            session.on_result(id, erratic(&window));
        } else if eager && at < channels[0].len() && random.bool() || !session.cut() {
            let to = channels[0].len().min(at + random.usize(most / 9..=most));
            session.push(&channels.iter().map(|channel| channel[at..to].to_vec()).collect::<Vec<_>>());
            if std::mem::replace(&mut at, to) == channels[0].len() {
                session.end();
            }
        }
    }
    assert!(running.is_empty());
    run.windows.sort_unstable();
    Run { language: session.language(), ..run }
}

#[test]
fn the_outcome_depends_on_neither_the_pushes_nor_the_order_of_results() {
    let voice = speech();
    let mut retried = 0;
    for seed in 0..48 {
        let mut random = fastrand::Rng::with_seed(seed);
        let cutting = Cutting {
            window: random.choice([3, 12, 30]).unwrap() * SAMPLE_RATE,
            split: seed % 3 == 0,
            overlap: random.bool(),
        };
        let live = (seed % 4 == 0).then_some(LIVE);
        let detection = &[Detection::Off, Detection::Signal, silero(), silero()][seed as usize % 7 % 4];
        let length = random.usize(1..90 * SAMPLE_RATE);
        let mut channel = || {
            let part = |_| match random.u8(..3) {
                0 => vec![0.0; random.usize(..9 * SAMPLE_RATE)],
                _ => voice[random.usize(..SAMPLE_RATE)..].to_vec(),
            };
            (0..).flat_map(part).take(length).collect()
        };
        let channels: Vec<Vec<f32>> = (0..=usize::from(cutting.split)).map(|_| channel()).collect();
        // Which detection settles the language of live audio does depend on the order.
        let languages = &[Language::ENGLISH][..usize::from(seed % 5 >= 3 || live.is_some())];
        let session = |ahead| {
            let settings = settings(cutting, languages, ahead);
            let settings = Settings { mixed: seed % 5 == 2, detection: detection.clone(), ..settings };
            Session::with_endpointing(settings, live)
        };
        let expected = run(session(1), &channels, 9 * length, false, &mut random);
        for (most, eager) in [(700, false), (9000, true), (700_000, false)] {
            let session = session(random.usize(1..9));
            assert!(run(session, &channels, most, eager, &mut random) == expected, "seed {seed}, {most}");
        }
        for channel in 0..2 {
            let events = expected.events.iter().filter(|event| live.is_none() || event.channel == channel);
            assert!(events.map(|event| event.until).is_sorted(), "seed {seed}");
        }
        assert_eq!(expected.events.last().unwrap().until, seconds(length), "seed {seed}");
        retried += usize::from(expected.windows.len() > expected.events.len());
    }
    assert!(retried > 10, "{retried}");
}

#[test]
fn endless_input_takes_bounded_memory() {
    let voice = speech();
    let ahead = 4;
    // In turn: the first window never returns; one vote, and then only silence; talk for ever.
    for (seed, stalls, talks) in [(0, true, true), (1, false, false), (2, false, true)] {
        let mut random = fastrand::Rng::with_seed(seed);
        let languages = &[Language::ENGLISH][..usize::from(stalls)];
        let mut session = Session::new(settings(CUTTING, languages, ahead));
        let mut pushes = 0;
        while let Some(action) = session.poll().filter(|_| pushes < if talks { 600 } else { 4000 }) {
            match action {
                Action::Submit(0, _) if stalls => {}
                Action::Submit(id, window) if talks => session.on_result(id, erratic(&window)),
                Action::Submit(id, window) => {
                    let hypothesis = words(Language::ENGLISH, 30, window.seconds(), &mut random);
                    session.on_result(id, Hypothesis { language_probability: 0.1, ..hypothesis });
                }
                Action::NeedAudio if session.cut() => {}
                Action::NeedAudio => {
                    session.push(&[if talks || pushes == 0 { voice.clone() } else { vec![0.0; 80_000] }]);
                    pushes += 1;
                }
                Action::FindVoices(..) | Action::Emit(_) | Action::NeedModels | Action::Done => {}
            }
            let held: Vec<usize> = session.planner.held().map(|span| span.samples.len()).collect();
            assert!(
                held.len() <= 500 + BACKLOG * ahead
                    && held.iter().sum::<usize>()
                        <= MAX_HELD_SAMPLES + (BACKLOG * ahead + 1) * CUTTING.window,
                "seed {seed}"
            );
        }
        assert_eq!((pushes < 600, session.language().is_some()), (stalls, true), "seed {seed}");
    }
}

#[test]
fn a_pause_gives_a_window_at_once_and_its_text_is_final() {
    let settings = settings(Cutting { split: true, ..CUTTING }, &[Language::ENGLISH], 4);
    let mut session = Session::with_endpointing(Settings { detection: silero(), ..settings }, Some(LIVE));
    let turn = [vec![0.0; 4 * SAMPLE_RATE], speech(), vec![0.0; 4 * SAMPLE_RATE]].concat();
    let mut transcript = Transcript::default();
    let mut submitted = Vec::new();
    for (index, frame) in turn.repeat(2).chunks(320).enumerate() {
        session.push(&[frame.to_vec(), vec![0.0; frame.len()]]);
        while session.cut() {}
        while let Some(action @ (Action::Submit(..) | Action::Emit(_))) = session.poll() {
            match action {
                Action::Submit(id, window) => {
                    submitted.push((seconds(index * 320 % turn.len()) - 4.0, window.seconds()));
                    session.on_result(
                        id,
                        words(Language::ENGLISH, 30, window.seconds(), &mut fastrand::Rng::with_seed(id)),
                    );
                }
                Action::Emit(event) => drop(transcript.add(event)),
                _ => {}
            }
        }
    }
    let spoken = seconds(speech().len());
    assert!(submitted.iter().all(|(at, _)| *at < spoken + 0.7), "{submitted:?} {spoken}");
    assert!(submitted.iter().map(|(_, length)| length).sum::<f64>() > 1.9 * spoken, "{submitted:?}");
    assert_eq!(transcript.chunks().len(), submitted.len());
}

#[test]
fn most_of_the_speech_decides_the_language_and_the_rest_is_named() {
    let german = Language::parse("de").unwrap();
    for mixed in [false, true] {
        let mut session = Session::new(Settings {
            mixed,
            ..settings(Cutting { window: 9 * SAMPLE_RATE, ..CUTTING }, &[], 4)
        });
        session.push(&[[&speech()[..3 * SAMPLE_RATE], &[0.0; 5 * SAMPLE_RATE]].concat().repeat(3)]);
        session.end();
        while session.cut() {}
        let mut spoken = Vec::new();
        let mut named = Vec::new();
        while let Some(action @ (Action::Submit(..) | Action::Emit(_))) = session.poll() {
            match action {
                Action::Submit(id, window) => {
                    let language =
                        window.language().unwrap_or(if id == 0 { Language::ENGLISH } else { german });
                    session.on_result(
                        id,
                        words(language, 30, window.seconds(), &mut fastrand::Rng::with_seed(id)),
                    );
                }
                Action::Emit(event) => {
                    spoken.extend(event.phrases.iter().map(|phrase| phrase.language.code()));
                    named.extend(
                        event
                            .other_languages
                            .iter()
                            .map(|other| (other.time.end < 3.5, other.language.unwrap().code())),
                    );
                }
                _ => {}
            }
        }
        assert_eq!(
            (session.language(), spoken),
            (Some(german), vec![if mixed { "en" } else { "de" }, "de", "de"])
        );
        assert_eq!(named, Vec::from_iter((!mixed).then_some((true, "en"))));
    }
}

#[test]
fn text_waits_for_its_voices_in_any_order_and_reading_waits_for_both() {
    let voice = speech();
    let ahead = 3;
    let mut session =
        Session::new(Settings { finds_voices: true, ..settings(CUTTING, &[Language::ENGLISH], ahead) });
    let mut random = fastrand::Rng::with_seed(0);
    let mut waiting = Vec::new();
    let mut starts = Vec::new();
    loop {
        match session.poll() {
            Some(Action::Submit(id, window)) => {
                session.on_result(id, words(Language::ENGLISH, 30, window.seconds(), &mut random))
            }
            Some(Action::FindVoices(id, _)) => waiting.push(id),
            Some(Action::Emit(event)) => starts.extend(event.pieces.iter().map(|piece| piece.time.start)),
            Some(Action::NeedAudio) if session.cut() => {}
            Some(Action::NeedAudio) if session.pushed() < 300 * SAMPLE_RATE => {
                session.push(std::slice::from_ref(&voice))
            }
            Some(Action::NeedAudio) => session.end(),
            Some(Action::NeedModels | Action::Done) => break,
            None => {
                let piece = whisperq_model::Piece { time: 0.0..6.0, ..Default::default() };
                session.on_pieces(waiting.swap_remove(random.usize(..waiting.len())), vec![piece]);
            }
        }
        assert!(waiting.len() <= ahead);
    }
    assert!(waiting.is_empty() && starts.len() >= 10 && starts.is_sorted_by(|a, b| a < b), "{starts:?}");
}
