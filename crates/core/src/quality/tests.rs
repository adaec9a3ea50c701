use whisperq_engine::{DecodeStats, Fallback, FallbackPolicy, Segment, Token, Window};
use whisperq_protocol::SAMPLE_RATE;
use whisperq_protocol::language::Language;

use super::*;
use crate::session::Span;

const GOOD: DecodeStats = DecodeStats {
    tokens: 30,
    avg_logprob: -0.1,
    compression_ratio: 1.2,
    end_logprob: Some(0.0),
    temperature: 0.0,
    timestamps: false,
    folded: true,
    fallbacks: 0,
};

/// Each segment is its end and its number of tokens.
fn hypothesis(segments: &[(f64, usize)], logprob: f32) -> Hypothesis {
    let token = Token { probability: logprob.exp(), ..Token::default() };
    let segment =
        |&(end, count): &(f64, usize)| Segment { start: 0.0, end, tokens: vec![token.clone(); count] };
    Hypothesis::new(Language::ENGLISH, segments.iter().map(segment).collect())
}

fn ten_seconds() -> Window {
    Window::plain(vec![0.0; 10 * SAMPLE_RATE])
}

/// The steps that the ladder takes when each attempt goes as `script` says.
fn climb(no_speech_prob: f32, script: impl Fn(usize) -> DecodeStats) -> Vec<Fallback> {
    let (mut attempts, mut steps, mut state) = (Vec::new(), Vec::new(), GOOD);
    loop {
        let DecodeStats { temperature, timestamps, folded, .. } = state;
        let decode = Some(DecodeStats { temperature, timestamps, folded, ..script(attempts.len()) });
        attempts.push(Hypothesis { decode, no_speech_prob: Some(no_speech_prob), ..hypothesis(&[], 0.0) });
        steps.push(Ladder.after(&ten_seconds(), &attempts));
        match steps[steps.len() - 1] {
            Fallback::Keep(_) => return steps,
            Fallback::WithTimestamps => state.timestamps = true,
            Fallback::Unfolded => state.folded = false,
            Fallback::Temperature(temperature) => state.temperature = temperature,
        }
    }
}

#[test]
fn a_loop_is_retried_unfolded_and_then_warmer() {
    let steps =
        climb(0.0, |attempt| DecodeStats { compression_ratio: if attempt < 3 { 9.0 } else { 1.0 }, ..GOOD });
    assert_eq!(
        steps,
        [Fallback::Unfolded, Fallback::Temperature(0.2), Fallback::Temperature(0.4), Fallback::Keep(3)]
    );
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
        judge(&Hypothesis { decode, no_speech_prob: Some(0.9), ..hypothesis(&[(9.0, 30)], -0.1) }, None)
    };
    let unsure = DecodeStats { avg_logprob: -2.0, ..GOOD };
    assert_eq!(
        [Some(unsure), Some(GOOD), None].map(verdict),
        [Verdict::Drop(Reason::NoSpeech), Verdict::Accept, Verdict::Accept]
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
        let voice_s = Some(10.0 * random.f64());
        if judge(&unknown, voice_s) != judge(&known, voice_s) {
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
        coverage::leaves_voice_out(&span, &(0..28 * SAMPLE_RATE), &[(0, &hypothesis(segments, 0.0))])
    };
    // No one stretch lacks enough, but all do together.
    assert!(is_left_out(&[(5.0, 9), (10.0, 9), (15.0, 9), (20.0, 9)]));
    assert!(!is_left_out(&[(8.0, 25), (19.0, 30)]) && !is_left_out(&[(28.0, 50)]));
    assert!(is_left_out(&[(20.0, 4)]) && is_left_out(&[(12.0, 70)]));
    assert!(is_left_out(&[(5.0, 30), (14.0, 9), (20.0, 40)]));
}
