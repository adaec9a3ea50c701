//! Cutting and endpointing from given voice activity, without a detector.

use whisperq_protocol::samples;

use super::*;

const CUTTING: Cutting = Cutting { window: 10 * SAMPLE_RATE, split: false, overlap: true };

/// A steady tone.
fn audio(seconds: usize) -> Buffer {
    Buffer {
        samples: (0..seconds * SAMPLE_RATE).map(|at| 0.3 * (at as f32).sin()).collect(),
        ..Buffer::default()
    }
}

/// A voice between each pair of times, in seconds.
fn activity(range: Range<usize>, voice: &[[f64; 2]], evidence: Evidence) -> VoiceActivity {
    let is_voiced = |at: usize| voice.iter().any(|[start, end]| (*start..*end).contains(&seconds(at)));
    let voiced: Vec<bool> = range.clone().step_by(HOP).map(is_voiced).collect();
    let evidence = vec![evidence; voiced.len()];
    let frames = Activity { levels: vec![1.0; voiced.len()], voiced };
    VoiceActivity { range, frames, evidence, echo: Vec::new(), voiceless: Vec::new(), first_onset: None }
}

#[test]
fn a_span_ends_at_a_long_silence_or_a_pause_and_otherwise_overlaps_the_next() {
    let audio = audio(13);
    for (voice, length_s, next_s) in [
        (&[[0.0, 4.0], [8.0, 13.0]][..], 4.4, 4.4),
        (&[[0.0, 4.0], [5.0, 8.0], [8.48, 13.0]], 8.24, 8.24),
        (&[[0.0, 13.0]], 10.0, 8.24),
        (&[[4.0, 13.0]], 0.0, 3.6),
    ] {
        let span = CUTTING.cut(&audio, &activity(0..audio.end(), voice, Evidence::Speech));
        assert_eq!([seconds(span.samples.len()), seconds(span.settled)], [length_s, next_s], "{voice:?}");
        assert_eq!(span.overlaps, next_s < length_s);
        let reasons: Vec<_> = span.skipped.iter().map(|skipped| skipped.reason).collect();
        assert_eq!(reasons, Vec::from_iter(span.samples.is_empty().then_some(SkipReason::NoSpeech)));
    }
}

#[test]
fn an_echo_is_muted_and_listed() {
    let audio = audio(3);
    let mut voice = activity(0..audio.end(), &[[0.0, 2.0]], Evidence::Speech);
    voice.echo = voice.frames.voiced.iter().map(|voiced| !voiced).collect();
    let span = CUTTING.cut(&audio, &voice);
    assert_eq!(span.skipped, [Skipped::new(2.0..3.0, SkipReason::Echo, None, 0)]);
    assert!(amplitude(&span.samples[..samples(2.0)]) > 0.1);
    assert!(amplitude(&span.samples[samples(2.0)..]) < 1e-3);
}

#[test]
fn a_silence_is_quiet_and_has_not_even_a_faint_voice() {
    let audio = audio(9);
    let mut voice =
        activity(0..audio.end(), &[[0.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 9.0]], Evidence::Speech);
    let second = |frame: usize| frame * HOP / SAMPLE_RATE;
    // The first pause is silent, the second loud, and the third may have a faint voice.
    let frames = 0..voice.evidence.len();
    voice.voiceless = frames.clone().map(|frame| [2, 4].contains(&second(frame))).collect();
    voice.frames.levels =
        frames.map(|frame| if [2, 6].contains(&second(frame)) { 0.001 } else { 1.0 }).collect();
    let span = CUTTING.cut(&audio, &voice);
    assert_eq!(span.silences, vec![125 * HOP..188 * HOP; 1]);
    assert_eq!(span.silences_in(150 * HOP..300 * HOP), vec![0..38 * HOP; 1]);
}

#[test]
fn a_faint_voice_is_a_blip_only_if_the_onset_is_in_its_span() {
    let audio = audio(9);
    for (onset_s, expected) in [(0.5, Evidence::Blip), (5.0, Evidence::Faint)] {
        let voice = activity(0..audio.end(), &[[0.0, 1.0]], Evidence::Faint);
        let voice = VoiceActivity { first_onset: Some(samples(onset_s)), ..voice };
        assert_eq!(CUTTING.cut(&audio, &voice).evidence, expected);
    }
}

#[test]
fn a_file_waits_for_a_whole_window_and_a_stream_for_a_pause_or_a_commit() {
    let audio = audio(6);
    assert_eq!(Limit::longest(&audio, CUTTING.window, false), None);
    assert_eq!(Limit::longest(&audio, CUTTING.window, true).unwrap().until, audio.end());

    let limit = |cuts, commit: Option<usize>| {
        let mut endpointer = Endpointer::new(Endpointing { pause: samples(0.5), cuts }, 0);
        endpointer.commits.extend(commit);
        let detect = |range| activity(range, &[[0.0, 2.0]], Evidence::Speech);
        let limit = endpointer.limit(&audio, CUTTING.window, false, detect);
        let found: Vec<_> = endpointer.found.iter().map(|speech| (speech.started, speech.at / HOP)).collect();
        assert_eq!(found, [(true, 0), (false, samples(2.0) / HOP)]);
        limit.map(|limit| (seconds(limit.until), limit.closes))
    };
    assert_eq!(limit(true, None), Some((2.36, false)));
    assert_eq!(limit(false, None), None);
    assert_eq!(limit(false, Some(samples(4.0))), Some((4.0, true)));
}
