//! From hypotheses to words, chunks and subtitles.

use whisperq_model::DecodeStats;
use whisperq_protocol::{Options, SkipReason, SubtitleOptions, Subtitles};

use super::*;

/// Each token lasts `step` seconds.
fn hypothesis(tokens: impl IntoIterator<Item = Vec<u8>>, start: f64, step: f64) -> Hypothesis {
    let token = |(index, bytes): (usize, Vec<u8>)| {
        let time = Some(start + index as f64 * step..start + (index + 1) as f64 * step);
        Token { id: 0, bytes, probability: 0.9, time }
    };
    let tokens = tokens.into_iter().enumerate().map(token).collect();
    Hypothesis::new(0, Language::ENGLISH, vec![Segment { start: 0.0, end: 30.0, tokens }])
}

/// It shares the time in `shared` with the span before.
pub fn span(channel: usize, shared: std::ops::Range<f64>, settled: f64) -> Span {
    let [offset, shared_until, settled] = [shared.start, shared.end, settled].map(whisperq_protocol::samples);
    Span { channel, offset, shared_until, settled, ..Span::default() }
}

pub fn pass(hypothesis: Hypothesis) -> [Pass; 1] {
    [Pass {
        range: 0..30 * SAMPLE_RATE,
        language: hypothesis.language,
        hypothesis: hypothesis.into(),
        kept: true,
    }]
}

fn call() -> Transcript {
    let mut options = Options::default();
    options.channels = Some(whisperq_protocol::Channels::Split);
    Transcript::new(&options)
}

pub fn by_word(text: &str, start: f64, step: f64) -> Hypothesis {
    hypothesis(text.split(' ').map(|word| format!(" {word}").into()), start, step)
}

fn transcript_of(hypothesis: Hypothesis) -> Transcript {
    let mut transcript = Transcript::default();
    transcript.add(Joiner::default().push(&span(0, 0.0..0.0, 999.0), &pass(hypothesis)));
    transcript
}

/// From tokens of two bytes, which split most characters.
fn transcript(text: &str, step: f64) -> Transcript {
    transcript_of(hypothesis(text.as_bytes().chunks(2).map(<[u8]>::to_vec), 0.0, step))
}

#[test]
fn words_are_whole_in_every_script() {
    for (text, expected) in [
        (" \"Well-known, isn't it ?\" ¿Sí?", "\"Well-known,|isn't|it ?\"|¿Sí?"),
        ("我们明天去北京，「开会」。", "我们|明天|去|北京，|「开会」。"),
        ("今日はiPhone 15で写真を撮る", "今日|は|iPhone|15|で|写真|を|撮る"),
        ("วันนี้อากาศดี", "วัน|นี้|อากาศ|ดี"),
        (" नमस्ते दुनिया।", "नमस्ते|दुनिया।"),
    ] {
        let transcript = transcript(text, 0.1);
        let words = transcript.words();
        assert_eq!(words.iter().map(|word| word.word.as_str()).collect::<Vec<_>>().join("|"), expected);
        assert_eq!(transcript.text(), text.trim());
        assert!(words.iter().flat_map(|word| [word.start, word.end]).is_sorted());
    }
}

#[test]
fn markers_and_loops_go_and_what_people_repeat_stays() {
    let looping = format!(" So{} end", " I think".repeat(9));
    for (text, step, expected) in [
        (" [BLANK_AUDIO]", 0.1, ""),
        (" (upbeat music)", 0.1, ""),
        (" ♪ Hello [door slams] there ♪", 0.1, "Hello there"),
        (" (a) or (b)", 0.1, "(a) or (b)"),
        (" No, no, no, no, no!", 0.1, "No, no, no, no, no!"),
        (&looping, 0.2, looping.trim()),
        (&looping, 0.01, "So I think end"),
        (&" no".repeat(14), 0.2, " no".repeat(14).trim()),
        (&"谢谢".repeat(30), 0.002, "谢谢"),
    ] {
        assert_eq!(transcript(text, step).text(), expected);
    }
    let removed = &transcript(&looping, 0.01).skipped()[0];
    assert_eq!(
        (removed.reason, removed.text.as_deref()),
        (SkipReason::Repetition, Some(" I think".repeat(8).trim()))
    );
}

#[test]
fn a_seam_neither_loses_nor_doubles_a_word() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        // Few different words, so that many are said twice within the overlap.
        let said: Vec<String> =
            (0..40).map(|at| format!(" w{}", if at % 3 == 0 { at } else { random.usize(..4) })).collect();
        let bytes = |words: &[String]| words.iter().map(|word| word.clone().into_bytes()).collect::<Vec<_>>();
        let mut first = bytes(&said[..25]);
        let mut second = bytes(&said[15..]);
        // At its edge, each window mishears or misses some.
        first.truncate(25 - random.usize(..4));
        first.push(b" garbled".into());
        let missed = random.usize(..4);
        second[missed] = b" Garbled.".into();
        let mut joiner = Joiner::default();
        let mut transcript = Transcript::default();
        let mut chunks =
            transcript.add(joiner.push(&span(0, 0.0..0.0, 6.0), &pass(hypothesis(first, 0.0, 0.4))));
        let second = hypothesis(second.split_off(missed), 0.4 * missed as f64 + 0.15 * random.f64(), 0.4);
        chunks.extend(transcript.add(joiner.push(&span(0, 6.0..10.0, 17.0), &pass(second))));
        assert_eq!(transcript.text(), said.concat().trim(), "seed {seed}");
        assert!(chunks == transcript.chunks() && chunks.iter().flat_map(|chunk| chunk.timestamp).is_sorted());
    }
}

#[test]
fn channels_are_merged_by_time() {
    let mut joiner = Joiner::default();
    let mut transcript = call();
    let one = |text: &str, start: f64| pass(hypothesis([text.into()], start, 1.0));
    assert_eq!(transcript.add(joiner.push(&span(0, 0.0..0.0, 0.0), &one("好", 5.0))), []);
    transcript.add(joiner.push(&span(1, 0.0..0.0, 9.0), &one("喂", 1.0)));
    assert_eq!((transcript.text().as_str(), transcript.words()[0].channel), ("喂 好", Some(1)));
    assert!(
        transcript
            .subtitles(Subtitles::Vtt, Default::default(), 9.0)
            .contains("00:00:05.000 --> 00:00:06.000\n<v Channel 0>好\n")
    );
}

#[test]
fn either_format_of_subtitles_gives_the_other() {
    use crate::transcript::convert_subtitles;
    let pieces =
        [" word", " 1", " <v", " b>", " &lt;", " &", " -->", " {\\a}", ".", ",", "\n\n", " WEBVTT", "好"];
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let text: String = (0..random.usize(0..60)).map(|_| random.choice(pieces).unwrap()).collect();
        let written = |format| transcript(&text, 0.4).subtitles(format, Default::default(), 99.0);
        for from in [Subtitles::Srt, Subtitles::Vtt] {
            for to in [Subtitles::Srt, Subtitles::Vtt] {
                assert_eq!(convert_subtitles(&written(from), to), written(to), "seed {seed}");
            }
        }
    }
    let voiced = "WEBVTT\n\n00:00:05.000 --> 00:00:06.000\n<v Channel 0>好\n\n";
    assert_eq!(
        convert_subtitles(voiced, Subtitles::Srt),
        "1\n00:00:05,000 --> 00:00:06,000\nChannel 0: 好\n\n"
    );
    let mut dashed = transcript(" Hello.", 0.1);
    dashed.name_channels(&["Ann --".into()]);
    let vtt = dashed.subtitles(Subtitles::Vtt, Default::default(), 9.0);
    assert_eq!(vtt.matches("-->").count(), 1);
    assert!(convert_subtitles(&vtt, Subtitles::Srt).contains("\nAnn --: Hello."));
}

#[test]
fn subtitles_keep_text_as_text_in_short_cues() {
    let tricky = transcript(" A <b>&amp; {\\an8}\n\nx --> y", 0.1);
    assert_eq!(
        tricky.subtitles(Subtitles::Vtt, Default::default(), 9.0),
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.400\nA &lt;b&gt;&amp;amp; {\\an8} x --&gt; y\n\n"
    );
    let srt = tricky.subtitles(Subtitles::Srt, Default::default(), 9.0);
    assert!(!srt.contains("<b") && !srt.contains("{\\") && srt.matches("-->").count() == 1);
    assert!(srt.replace('\u{2060}', "").ends_with("A <b>&amp; {\\an8} x --> y\n\n"));

    let long: String = (0..150).map(|at| format!(" word{at}")).collect();
    for step in [0.0, 0.05, 0.4] {
        let srt = transcript(&long, step).subtitles(Subtitles::Srt, Default::default(), 999.0);
        let cues: Vec<Vec<&str>> = srt.split_terminator("\n\n").map(|cue| cue.lines().collect()).collect();
        assert!(cues.iter().all(|cue| cue.len() <= 4 && cue.iter().all(|line| line.len() <= 42)));
        assert!(
            cues.iter().flat_map(|cue| cue[1].split(" --> ")).is_sorted()
                && cues.iter().all(|cue| cue[1][..12] < cue[1][17..])
        );
        assert_eq!(cues.iter().map(|cue| cue[2..].join(" ")).collect::<Vec<_>>().join(" "), long.trim());
    }
}

#[test]
fn any_bytes_give_words_that_spell_the_text() {
    let parts = [" ", "\n", "a", "好", "「", "ก", "้", "[", "]", "(", ")", "♪", ".", "\u{3000}", "🙂", "\0"]
        .map(str::as_bytes);
    for seed in 0..5000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let token = |_| {
            let part = random.choice(parts).unwrap();
            part[..if random.u8(..8) == 0 { random.usize(..part.len()) } else { part.len() }].to_vec()
        };
        let transcript = transcript_of(hypothesis((0..seed % 30).map(token), 0.0, 0.3));
        let spelled: String = transcript.words().into_iter().map(|word| word.word).collect();
        assert!(
            spelled.split_whitespace().collect::<String>()
                == transcript.text().split_whitespace().collect::<String>(),
            "seed {seed}"
        );
        let srt = transcript.subtitles(Subtitles::Srt, Default::default(), 30.0);
        assert!(
            !srt.contains('\0') && srt.split_terminator("\n\n").all(|cue| cue.lines().count() >= 3),
            "seed {seed}"
        );
    }
}

#[test]
fn an_answer_comes_between_two_questions_of_one_segment() {
    let mut joiner = Joiner::default();
    let mut transcript = call();
    let mut questions = by_word("Is it far? Can I walk?", 0.0, 0.3);
    questions.segments[0].tokens[3..]
        .iter_mut()
        .flat_map(|token| &mut token.time)
        .for_each(|time| *time = time.start + 0.8..time.end + 0.8);
    transcript.add(joiner.push(&span(0, 0.0..0.0, 0.0), &pass(questions)));
    transcript.add(joiner.push(&span(1, 0.0..0.0, 9.0), &pass(by_word("Not very.", 1.0, 0.3))));
    assert_eq!(transcript.text(), "Is it far? Not very. Can I walk?");
}

#[test]
fn cues_end_at_sentences_and_clauses_and_stay_up_to_be_read() {
    let text = "We left the harbour at dawn, and the wind carried us past the lighthouse before anyone was awake. \
        Nobody spoke. Mr. Ward made some tea.";
    let transcript = transcript_of(by_word(text, 0.0, 0.3));
    let cues = |options| {
        let srt = transcript.subtitles(Subtitles::Srt, options, 99.0);
        srt.split_terminator("\n\n")
            .map(|cue| cue.lines().skip(1).collect::<Vec<_>>().join("|"))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        cues(SubtitleOptions::default()),
        [
            "00:00:00,000 --> 00:00:01,716|We left the harbour at dawn,",
            "00:00:01,800 --> 00:00:05,316|and the wind carried us past|the lighthouse before anyone was awake.",
            "00:00:05,400 --> 00:00:07,440|Nobody spoke. Mr. Ward made some tea.",
        ]
    );
    let mut narrow = SubtitleOptions::default();
    (narrow.max_columns, narrow.max_lines) = (20, 1);
    assert!(
        cues(narrow).iter().all(|cue| cue.len() <= 30 + 20 && cue[30..].contains(' ')),
        "{:?}",
        cues(narrow)
    );
    let hurried = transcript_of(by_word("Extraordinarily uncharacteristic, nevertheless!", 0.0, 0.3));
    assert!(hurried.subtitles(Subtitles::Srt, Default::default(), 9.0).contains("--> 00:00:02,350"));
}

#[test]
fn chinese_is_written_in_the_script_asked_for() {
    use whisperq_protocol::language::Script;
    for (script, expected) in
        [(Script::Simplified, "他的头发后来发现了"), (Script::Traditional, "他的頭髮後來發現了")]
    {
        let passes = pass(hypothesis(["他的头发後來发现了".into()], 0.0, 3.0));
        let mut event = Joiner::default().push(&span(0, 0.0..0.0, 99.0), &passes);
        Style { script: Some(script), ..Style::default() }.apply(&mut event);
        assert_eq!(event.phrases[0].text(), expected);
    }
}

#[test]
fn a_sentence_that_is_both_unsure_and_too_fast_is_skipped() {
    for (step, probability, is_dropped) in [(0.05, 0.2, true), (0.3, 0.2, false), (0.05, 0.9, false)] {
        let mut hypothesis = by_word("Right. I think that is it.", 0.0, step);
        hypothesis.decode = Some(DecodeStats { end_logprob: Some(0.0), ..DecodeStats::default() });
        hypothesis.segments[0].tokens.iter_mut().for_each(|token| token.probability = probability);
        let transcript = transcript_of(hypothesis);
        let skipped: Vec<String> = transcript.skipped().into_iter().filter_map(|sound| sound.text).collect();
        assert_eq!(transcript.text() == "Right.", is_dropped);
        assert_eq!(skipped.concat().trim(), if is_dropped { "I think that is it." } else { "" });
    }
}

#[test]
fn a_cue_does_not_end_at_an_initial_even_where_the_speaker_pauses() {
    let text = "The famous speech was given by President John F. Kennedy in the summer of that year.";
    let mut hypothesis = by_word(text, 0.0, 0.3);
    let later = hypothesis.segments[0].tokens[9..].iter_mut().flat_map(|token| &mut token.time);
    later.for_each(|time| *time = time.start + 0.5..time.end + 0.5);
    let srt = transcript_of(hypothesis).subtitles(Subtitles::Srt, Default::default(), 9.0);
    assert!(srt.contains("F. Kennedy") && srt.contains("\n2\n"), "{srt}");
}

#[test]
fn an_unsure_word_where_the_voice_ends_is_skipped() {
    for (text, probability, voice_s, expected) in [
        ("A thin figure, and", 0.3, 1.1, "A thin figure,"),
        ("A thin figure, and", 0.9, 1.1, "A thin figure, and"),
        ("A thin figure, Ann.", 0.3, 1.4, "A thin figure, Ann."),
        ("She is so thin", 0.3, 1.1, "She is so thin"),
    ] {
        let mut hypothesis = by_word(text, 0.0, 0.3);
        hypothesis.decode = Some(DecodeStats { end_logprob: Some(0.0), ..DecodeStats::default() });
        hypothesis.segments[0].tokens[3].probability = probability;
        let voiced = vec![true; whisperq_protocol::samples(voice_s) / whisperq_audio::vad::HOP];
        let event = Joiner::default().push(&Span { voiced, ..span(0, 0.0..0.0, 99.0) }, &pass(hypothesis));
        assert_eq!(
            (event.phrases[0].text().trim(), event.skipped.len()),
            (expected, usize::from(text != expected))
        );
    }
}
