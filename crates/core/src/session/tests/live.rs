//! Streams against a model that hears each window as one word.

use whisperq_protocol::live::{Format, Frame, Open};
use whisperq_protocol::{LiveEventKind, Options, SampleEncoding, SkipReason, Utterance};

use super::opinion::Script;
use super::route::{BOTH, asked, language};
use super::*;
use crate::session::live::{Intake, Output, Piece, Stream};
use whisperq_protocol::live::MAX_AHEAD_S;

fn open(channels: usize, silence_ms: u64) -> Open {
    let format = Format { encoding: SampleEncoding::F32Le, rate: SAMPLE_RATE, channels };
    let (events, final_until, last_language, warnings) = Default::default();
    Open {
        events,
        format,
        offset: 0,
        final_until,
        last_language,
        speaker_state: None,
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
    stream_to(settings(CUTTING, &[Language::ENGLISH], 16), &mut fluent, open, (audio, commits), most, random)
}

fn stream_to(
    mut settings: Settings,
    model: &mut dyn FnMut(&Window) -> Hypothesis,
    open: &Open,
    (audio, commits): (&[u8], &[u64]),
    most: usize,
    random: &mut fastrand::Rng,
) -> Vec<(LiveEventKind, u64, u64)> {
    settings.detection = silero();
    let mut stream = Stream::new(settings, open);
    let mut intake = Intake::new(open.format, open.offset, open.format.bytes(MAX_AHEAD_S));
    commits
        .iter()
        .for_each(|at| intake.add(Frame { offset: Some(*at), commit: true, ..Frame::default() }).unwrap());
    let mut events = Vec::new();
    while events.len() < most {
        match stream.poll() {
            Some(Output::Submit(id, window)) => stream.on_result(id, model(&window)),
            Some(Output::Event(kind, offset)) => {
                intake.settled = offset;
                events.push((kind, offset, intake.received()));
            }
            Some(Output::FindVoices(..)) => unreachable!("no speakers were asked for"),
            Some(Output::Done(_)) => break,
            None => match (intake.take(1, 99_999), stream.due_partial()) {
                (Some(piece), _) => stream.feed(piece).unwrap(),
                (None, Some(channel)) => {
                    let window = stream.partial(channel);
                    stream.on_partial(window.as_ref().map(&mut *model));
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
        (4..=5).contains(&partials.len())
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
        let mut random = fastrand::Rng::with_seed(seed);
        let mut open = open(2, 500);
        let mut said = Vec::new();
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
    let mut stream = Stream::new(settings(CUTTING, &[], 2), &open(1, 500));
    assert!(stream.feed(Piece::Audio(bytes(&[vec![f32::NAN; 9]]))).is_err());
}

#[test]
fn a_stream_follows_its_speakers_language_and_one_models_tokens_never_reach_another() {
    let english = "We are going to walk along the river this evening with them.";
    let clear = Script(english, 0.95, "en");
    let lost = Script("Tong din yang cash when do your chambiant hu tru.", 0.4, "en");
    let chinese = Script("我 们 今 天 晚 上 沿 着 河 边 散 步", 0.9, "zh");
    // The loudness of each sentence tells the scripted models what is spoken.
    let mut audio = sentences(&[0.5, 4.5, 8.5, 12.5, 16.5], 21);
    audio[4 * SAMPLE_RATE..12 * SAMPLE_RATE].iter_mut().for_each(|sample| *sample *= 0.2);
    let loud = whisperq_audio::level::amplitude(&audio[..SAMPLE_RATE]);
    for (last, expected) in
        [(None, &[0, 0, 1, 1, 1, 0, 0][..]), (Some(language("zh")), &[1, 0, 0, 1, 1, 1, 0, 0])]
    {
        let mut finals_by = Vec::new();
        let mut prefixes = 0;
        let mut model = |window: &Window| {
            let is_english = whisperq_audio::level::amplitude(&window.samples) > loud / 2.0;
            let script = if is_english { clear } else { [lost, chinese][window.model] };
            assert!(window.prefix().iter().all(|id| *id as usize == window.model));
            assert_eq!(window.prefix().len(), window.decoder.prefix.len());
            prefixes += window.prefix().len();
            finals_by.extend(window.decoder.timestamps.then_some(window.model));
            let mut hypothesis = script.hypothesis(window);
            hypothesis.segments[0].tokens.iter_mut().for_each(|token| token.id = window.model as u32);
            hypothesis
        };
        let open = Open { last_language: vec![last], ..open(1, 500) };
        let settings = asked(BOTH, r#"{"return_timestamps": true}"#).unwrap().0;
        let random = &mut fastrand::Rng::with_seed(3);
        let said = finals(&stream_to(
            settings,
            &mut model,
            &open,
            (&bytes(&[audio.clone()]), &[]),
            usize::MAX,
            random,
        ));
        assert_eq!(Vec::from_iter(said.iter().map(|said| &*said.language)), ["en", "zh", "zh", "en", "en"]);
        assert!(
            said.iter().all(|said| !said.language_holds && (said.text == english) == (said.language == "en"))
        );
        assert!(prefixes > 0 && finals_by == expected, "{finals_by:?}");
    }
}

#[test]
fn an_utterance_or_a_commit_whose_sound_gets_no_words_is_skipped() {
    let mut audio = sentences(&[0.5], 16);
    let mut random = fastrand::Rng::with_seed(4);
    audio[5 * SAMPLE_RATE..11 * SAMPLE_RATE]
        .iter_mut()
        .for_each(|sample| *sample = 0.1 * (random.f32() - 0.5));
    let open = open(1, 0);
    let commits = [4.0, 4.9, 15.0].map(|seconds| open.format.bytes(seconds));
    let mut silent = |_: &Window| Hypothesis::new(0, Language::ENGLISH, Vec::new());
    let settings = settings(CUTTING, &[Language::ENGLISH], 16);
    let events =
        stream_to(settings, &mut silent, &open, (&bytes(&[audio]), &commits), usize::MAX, &mut random);
    let skipped = events.iter().filter_map(|(kind, ..)| match kind {
        LiveEventKind::Skipped { start, end, reason, .. } => Some((start.floor(), end.round(), *reason)),
        _ => None,
    });
    assert_eq!(
        Vec::from_iter(skipped),
        [(0.0, 3.0, SkipReason::Doubtful), (4.0, 11.0, SkipReason::NoSpeech)]
    );
}
