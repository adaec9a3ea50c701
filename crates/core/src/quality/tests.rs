use whisperq_model::{DecodeStats, DecoderOptions, Fallback, FallbackPolicy, Segment, Token, Window};
use whisperq_protocol::SAMPLE_RATE;
use whisperq_protocol::language::Language;

use super::*;
use crate::data::{Pass, Span};

const GOOD: DecodeStats = DecodeStats {
    tokens: 30,
    avg_logprob: -0.1,
    compression_ratio: 1.2,
    end_logprob: Some(0.0),
    temperature: 0.0,
    timestamps: false,
    folded: true,
    prompt_dropped: false,
    fallbacks: 0,
};

/// Each segment is its end and its number of tokens.
fn hypothesis(segments: &[(f64, usize)], logprob: f32) -> Hypothesis {
    let token = Token { probability: logprob.exp(), ..Token::default() };
    let segment =
        |&(end, count): &(f64, usize)| Segment { start: 0.0, end, tokens: vec![token.clone(); count] };
    Hypothesis::new(0, Language::ENGLISH, segments.iter().map(segment).collect())
}

fn pass(time: std::ops::Range<f64>, hypothesis: Hypothesis) -> Pass {
    let [start, end] = [time.start, time.end].map(whisperq_protocol::samples);
    Pass { range: start..end, hypothesis: hypothesis.into(), language: Language::ENGLISH, kept: true }
}

fn ten_seconds() -> Window {
    Window::plain(vec![0.0; 10 * SAMPLE_RATE])
}

/// The steps that the ladder takes when each attempt goes as `script` says.
fn climb(no_speech_prob: f32, script: impl Fn(usize) -> DecodeStats) -> Vec<Fallback> {
    climb_with(&ten_seconds(), no_speech_prob, script)
}

fn climb_with(window: &Window, no_speech_prob: f32, script: impl Fn(usize) -> DecodeStats) -> Vec<Fallback> {
    let mut attempts = Vec::new();
    let mut steps = Vec::new();
    let mut state = GOOD;
    loop {
        let DecodeStats { temperature, timestamps, folded, prompt_dropped, .. } = state;
        let decode =
            Some(DecodeStats { temperature, timestamps, folded, prompt_dropped, ..script(attempts.len()) });
        attempts.push(Hypothesis { decode, no_speech_prob: Some(no_speech_prob), ..hypothesis(&[], 0.0) });
        steps.push(Ladder.after(window, &attempts));
        match steps[steps.len() - 1] {
            Fallback::Keep(_) => return steps,
            Fallback::WithTimestamps => state.timestamps = true,
            Fallback::WithoutTimestamps => state.timestamps = false,
            Fallback::WithoutPrompt => state.prompt_dropped = true,
            Fallback::Unfolded => state.folded = false,
            Fallback::Temperature(temperature) => state.temperature = temperature,
        }
    }
}

#[test]
fn a_loop_is_retried_unfolded_and_then_warmer() {
    let steps = climb(0.0, |attempt| DecodeStats {
        tokens: 200,
        compression_ratio: if attempt < 3 { 9.0 } else { 1.0 },
        ..GOOD
    });
    assert_eq!(
        steps,
        [Fallback::Unfolded, Fallback::Temperature(0.2), Fallback::Temperature(0.4), Fallback::Keep(3)]
    );
}

#[test]
fn a_prompt_goes_at_the_first_loop_or_before_the_high_temperatures() {
    let window = Window {
        decoder: DecoderOptions { prompt: hypothesis(&[(1.0, 1)], 0.0).prefix(1), ..Default::default() },
        ..ten_seconds()
    };
    let looping = |attempt| DecodeStats { compression_ratio: if attempt == 0 { 9.0 } else { 1.0 }, ..GOOD };
    assert_eq!(climb_with(&window, 0.0, looping), [Fallback::WithoutPrompt, Fallback::Keep(1)]);
    let steps = climb_with(&window, 0.0, |_| DecodeStats { avg_logprob: -3.0, ..GOOD });
    assert_eq!((steps.len(), steps[2], steps[3]), (8, Fallback::Temperature(0.4), Fallback::WithoutPrompt));
}

#[test]
fn the_surest_unfolded_attempt_without_a_loop_is_kept_when_all_fail() {
    let steps = climb(0.0, |attempt| match attempt {
        0 => DecodeStats { avg_logprob: -1.1, ..GOOD },
        2 => DecodeStats { avg_logprob: -2.0, ..GOOD },
        3 => DecodeStats { end_logprob: None, ..GOOD },
        _ => DecodeStats { avg_logprob: -3.0, ..GOOD },
    });
    assert_eq!((steps.len(), steps[6]), (7, Fallback::Keep(2)));
}

#[test]
fn a_hesitant_end_to_sparse_text_is_retried_with_timestamps() {
    for (tokens, end, retried) in [(2, -0.5, true), (2, 0.0, false), (30, -0.5, false)] {
        let steps = climb(0.0, |_| DecodeStats { tokens, end_logprob: Some(end), ..GOOD });
        assert_eq!(steps[0] == Fallback::WithTimestamps, retried);
    }
}

#[test]
fn dense_text_runs_past_the_usual_limit_and_a_loop_does_not() {
    let cut_off = |ratio: f32| (1..999).find(|tokens| Ladder.is_runaway(&ten_seconds(), *tokens, &|| ratio));
    assert_eq!((cut_off(1.5), cut_off(3.0)), (Some(550), Some(224)));
}

#[test]
fn no_speech_needs_an_unsure_model_too_and_is_not_retried() {
    let verdict = |decode: Option<DecodeStats>| {
        judge(
            &Hypothesis { decode, no_speech_prob: Some(0.9), ..hypothesis(&[(9.0, 30)], -0.1) },
            Evidence::Signal,
            9.0,
        )
    };
    let unsure = DecodeStats { avg_logprob: -2.0, ..GOOD };
    assert_eq!(
        [Some(unsure), Some(GOOD), None].map(verdict),
        [Verdict::NoSpeech, Verdict::Accept, Verdict::Accept]
    );
    assert_eq!(climb(0.9, |_| unsure), [Fallback::Keep(0)]);
}

#[test]
fn no_speech_prob_is_asked_for_whenever_it_could_change_the_verdict() {
    let mut changed = 0;
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let unknown = hypothesis(&[(9.0, random.usize(1..30))], -2.5 * random.f32());
        let known = Hypothesis { no_speech_prob: Some(random.f32()), ..unknown.clone() };
        let voice_s = 10.0 * random.f64();
        let evidence = random.choice([Evidence::Signal, Evidence::Speech]).unwrap();
        let voice_s = voice_s.max(unknown.tokens().count() as f64 / rate::FAST_SPEECH);
        if judge(&unknown, evidence, voice_s) != judge(&known, evidence, voice_s) {
            changed += 1;
            assert!(Ladder.needs_no_speech_prob(&ten_seconds(), &unknown), "seed {seed}");
        }
    }
    assert!(changed > 100);
}

#[test]
fn voice_without_enough_tokens_is_noticed_wherever_it_lies() {
    // Voice for 20 s, and none for 8 more.
    let span = Span { voiced: (0..1750).map(|frame| frame < 1250).collect(), ..Span::default() };
    let is_left_out = |segments: &[(f64, usize)]| {
        coverage::leaves_voice_out(
            &span,
            &(0..28 * SAMPLE_RATE),
            &[pass(0.0..28.0, hypothesis(segments, 0.0))],
        )
    };
    // No one stretch lacks enough, but all do together.
    assert!(is_left_out(&[(5.0, 9), (10.0, 9), (15.0, 9), (20.0, 9)]));
    assert!(!is_left_out(&[(8.0, 25), (19.0, 30)]) && !is_left_out(&[(28.0, 50)]));
    assert!(is_left_out(&[(20.0, 4)]) && is_left_out(&[(12.0, 70)]));
    assert!(is_left_out(&[(5.0, 30), (14.0, 9), (20.0, 40)]));
}

#[test]
fn repeats_that_can_have_been_said_stand_if_a_second_attempt_has_them_too() {
    let steps = climb(0.0, |_| DecodeStats { tokens: 40, compression_ratio: 4.0, ..GOOD });
    assert_eq!(steps, [Fallback::Unfolded, Fallback::Temperature(0.2), Fallback::Keep(1)]);
}

#[test]
fn thin_text_with_timestamps_gives_way_to_clearly_more_without() {
    let window = Window {
        decoder: DecoderOptions { timestamps: true, ..Default::default() },
        voice_s: Some(9.0),
        ..ten_seconds()
    };
    let attempt = |tokens, timestamps| {
        let mut attempt = Hypothesis {
            decode: Some(DecodeStats { timestamps, ..GOOD }),
            ..hypothesis(&[(10.0, tokens)], -0.1)
        };
        attempt.segments[0].tokens.iter_mut().for_each(|token| token.bytes = b" a".into());
        attempt
    };
    assert_eq!(Ladder.after(&window, &[attempt(40, true)]), Fallback::Keep(0));
    assert_eq!(Ladder.after(&window, &[attempt(24, true)]), Fallback::WithoutTimestamps);
    for (tokens, kept) in [(25, 0), (33, 1)] {
        assert_eq!(Ladder.after(&window, &[attempt(24, true), attempt(tokens, false)]), Fallback::Keep(kept));
    }
}

#[test]
fn the_surer_the_detector_the_less_the_models_doubt_counts() {
    let doubted = Hypothesis { no_speech_prob: Some(0.8), ..hypothesis(&[(9.0, 4)], -0.7) };
    let is_kept = |evidence, voice_s| judge(&doubted, evidence, voice_s) == Verdict::Accept;
    assert!(is_kept(Evidence::Assumed, 0.5) && is_kept(Evidence::Speech, 8.0));
    assert!(
        !is_kept(Evidence::Speech, 0.5) && !is_kept(Evidence::Faint, 8.0) && !is_kept(Evidence::Signal, 8.0)
    );
}

#[test]
fn voice_between_segments_is_a_gap_unless_its_text_is_there_already() {
    let span = Span { voiced: vec![true; 625], evidence: Evidence::Speech, ..Span::default() };
    let said = |ids: std::ops::Range<u32>, start, end| Segment {
        start,
        end,
        tokens: ids.map(|id| Token { id, ..Token::default() }).collect(),
    };
    let of = |time, segments| pass(time, Hypothesis::new(0, Language::ENGLISH, segments));
    let passes = [of(0.0..10.0, vec![said(0..9, 0.4, 3.0), said(20..29, 6.0, 9.5)])];
    assert_eq!(
        coverage::gaps(&span, 0..10 * SAMPLE_RATE, &passes),
        vec![3 * SAMPLE_RATE..6 * SAMPLE_RATE; 1]
    );
    let repeats = |ids| coverage::repeats_neighbours(&of(3.0..6.0, vec![said(ids, 0.0, 3.0)]), &passes);
    assert!(repeats(5..10) && !repeats(9..20));
}
