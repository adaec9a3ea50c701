//! Streams against a model that hears each window as one word.

use whisperq_protocol::live::{Format, Frame, Open};
use whisperq_protocol::{LiveEventKind, Options, SampleEncoding, Utterance};

use super::*;
use crate::session::live::{Intake, MAX_AHEAD_S, Output, Piece, Stream};

fn open(channels: usize, silence_ms: u64) -> Open {
    let format = Format { encoding: SampleEncoding::F32Le, rate: SAMPLE_RATE, channels };
    let (events, final_until, warnings) = Default::default();
    Open {
        events,
        format,
        offset: 0,
        final_until,
        partials: true,
        silence_ms,
        options: Options::default(),
        warnings,
    }
}

fn bytes(channels: &[Vec<f32>]) -> Vec<u8> {
    (0..channels[0].len())
        .flat_map(|at| channels.iter().flat_map(move |samples| samples[at].to_le_bytes()))
        .collect()
}

fn fluent(window: &Window) -> Hypothesis {
    let count = 1 + (4.0 * window.seconds()) as usize;
    words(Language::ENGLISH, count, window.seconds(), &mut fastrand::Rng::with_seed(fingerprint(window)))
}

/// Sends the audio from the opening's offset as the window allows, and stops after `most` events. Each comes with its
/// offset, and with the bytes that had been sent.
fn stream(
    open: &Open,
    audio: &[u8],
    commits: &[u64],
    most: usize,
    random: &mut fastrand::Rng,
) -> Vec<(LiveEventKind, u64, u64)> {
    let mut stream = Stream::new(
        settings(Cutting { detection: silero(), ..CUTTING }, &[Language::ENGLISH], 16),
        open,
        true,
    );
    let mut intake = Intake::new(open.format, open.offset, open.format.bytes(MAX_AHEAD_S));
    commits
        .iter()
        .for_each(|at| intake.add(Frame { offset: Some(*at), commit: true, ..Frame::default() }).unwrap());
    let mut events = Vec::new();
    while events.len() < most {
        match stream.poll() {
            Some(Output::Submit(id, window)) => stream.on_result(id, fluent(&window)),
            Some(Output::Event(kind, offset)) => {
                intake.settled = offset;
                events.push((kind, offset, intake.received()));
            }
            Some(Output::Done(_)) => break,
            None => match (intake.take(1, 99_999), stream.due_partial()) {
                (Some(piece), _) => stream.feed(piece).unwrap(),
                (None, Some(channel)) => {
                    let window = stream.partial(channel);
                    stream.on_partial(window.as_ref().map(fluent));
                }
                (None, None) => {
                    let from = intake.received() as usize;
                    let to = audio.len().min(from + random.usize(..8000));
                    let pcm = Some(audio[from..to].to_vec().into());
                    intake.add(Frame { pcm, end: to == audio.len(), ..Frame::default() }).unwrap();
                }
            },
        }
    }
    events
}

fn finals(events: &[(LiveEventKind, u64, u64)]) -> Vec<Utterance> {
    events
        .iter()
        .filter_map(|(kind, ..)| if let LiveEventKind::Final(it) = kind { Some(it.clone()) } else { None })
        .collect()
}

/// The sentence of `weather.wav`, which has no pause, at each of these seconds.
fn sentences(starts: &[f64], seconds: usize) -> Vec<f32> {
    let sentence =
        whisperq_audio::samples(&include_bytes!("../../../../../tests/fixtures/weather.wav")[..]).unwrap();
    let mut all = vec![0.0; seconds * SAMPLE_RATE];
    starts.iter().for_each(|start| {
        all[whisperq_protocol::samples(*start)..][..sentence.len()].copy_from_slice(&sentence)
    });
    all
}

#[test]
fn an_utterance_gets_partials_and_then_its_final_right_after_the_pause() {
    let open = open(1, 500);
    let events =
        stream(&open, &bytes(&[sentences(&[20.0], 100)]), &[], usize::MAX, &mut fastrand::Rng::with_seed(1));
    let told: Vec<_> = events.iter().filter(|(kind, ..)| *kind != LiveEventKind::Alive).collect();
    let sent = |index: usize| open.format.seconds(told[index].2);
    let [
        (LiveEventKind::SpeechStarted { at: start, .. }, ..),
        partials @ ..,
        (LiveEventKind::SpeechStopped { at: end, .. }, ..),
        (LiveEventKind::Final(said), offset, _),
    ] = &told[..]
    else {
        panic!("{told:?}")
    };
    assert!(
        (2..=3).contains(&partials.len())
            && partials.iter().all(|(kind, ..)| matches!(kind, LiveEventKind::Partial { .. }))
    );
    assert!((19.9..20.3).contains(start) && (22.3..22.8).contains(end), "{start} {end}");
    assert!(sent(1) < start + 0.9 && sent(told.len() - 1) < end + 0.75, "{told:?}");
    assert!(
        said.start < start + 0.1 && (*end..=open.format.seconds(*offset)).contains(&said.end),
        "{said:?}"
    );
    assert!(events.is_sorted_by_key(|(_, offset, _)| *offset) && events.len() < 20);
}

#[test]
fn without_a_pause_setting_a_commit_ends_the_utterance_and_is_answered_even_in_silence() {
    let open = open(1, 0);
    let commits = [1.0, 9.0, 9.5].map(|seconds| open.format.bytes(seconds));
    let events = stream(
        &open,
        &bytes(&[sentences(&[2.0, 5.5], 12)]),
        &commits,
        usize::MAX,
        &mut fastrand::Rng::with_seed(2),
    );
    let said = finals(&events);
    assert!(said.len() == 1 && said[0].start < 2.3 && said[0].end > 7.8, "{said:?}");
    for commit in commits {
        assert!(
            events.iter().any(|(_, offset, sent)| *offset == commit && *sent < commit + 8000),
            "{events:?}"
        );
    }
}

#[test]
fn a_stream_that_is_resumed_after_any_event_has_each_utterance_once() {
    let starts = [vec![0.5, 4.0, 7.5, 15.0], vec![2.0, 6.5, 12.0, 15.5]];
    let audio = bytes(&starts.clone().map(|starts| sentences(&starts, 19)));
    for seed in 0..12 {
        let (mut random, mut open, mut said) = (fastrand::Rng::with_seed(seed), open(2, 500), Vec::new());
        open.final_until = vec![0.0; 2];
        loop {
            let most = random.usize(1..20);
            let events = stream(&open, &audio, &[], most, &mut random);
            finals(&events).iter().for_each(|said| open.final_until[said.channel] = said.end);
            said.extend(finals(&events));
            open.offset = events.last().map_or(open.offset, |(_, offset, _)| *offset);
            if events.len() < most {
                break;
            }
        }
        for (channel, starts) in starts.iter().enumerate() {
            let own: Vec<_> = said.iter().filter(|said| said.channel == channel).collect();
            let is_whole = |(said, start): (&&Utterance, &f64)| {
                (said.start - start).abs() < 0.3 && (said.end - start - 2.55).abs() < 0.35
            };
            assert!(
                own.len() == starts.len() && own.iter().zip(starts).all(is_whole),
                "seed {seed}: {own:?}"
            );
        }
    }
}

#[test]
fn samples_that_are_not_numbers_are_refused() {
    let mut stream = Stream::new(settings(CUTTING, &[], 2), &open(1, 500), true);
    assert!(stream.feed(Piece::Audio(bytes(&[vec![f32::NAN; 9]]))).is_err());
}
