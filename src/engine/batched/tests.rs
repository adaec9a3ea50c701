//! The backends against one another, on a real model.

use super::*;

const HELLO: &str = "Hello and welcome. This recording was sent to a worker, which turned it into the words that you are reading now.";

/// Runs windows through an idle engine, as many at once as it takes, and returns results in order.
fn hear_all(engine: &mut dyn Engine, windows: &[Window]) -> Result<Vec<Heard>, Fault> {
    let windows: Vec<_> = (0..).zip(windows.iter().cloned().map(Arc::new)).collect();
    let mut outcomes = Vec::new();
    for batch in windows.chunks(engine.about().rows) {
        engine.start(batch)?;
        let expected = outcomes.len() + batch.len();
        while outcomes.len() < expected {
            outcomes.extend(engine.step(Turn::All));
        }
    }
    outcomes.sort_by_key(|(id, _)| *id);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

fn engine(model: &Arc<Model>, flags: &[(&str, &str)]) -> Batched {
    let settings = Settings::with(&[&[("batch.max_size", "3"), ("engine.device", "cpu")], flags].concat());
    Batched::load(model.clone(), Device::open(settings.engine.gpu, 2).unwrap(), &settings).unwrap()
}

pub fn speech(path: &str) -> Vec<f32> {
    let bytes = std::fs::read(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    crate::audio::samples(bytes, &Settings::with(&[]).limits).unwrap()
}

/// Different lengths, options and languages.
fn mixed_batch(model: &Model) -> Vec<Window> {
    let plain = |name: &str| Window::plain(speech(&format!("tests/fixtures/{name}")));
    vec![
        Window::plain(speech("samples/hello.ogg")),
        Window { timestamps: true, ..plain("train.opus") },
        Window { languages: Vec::new(), ..plain("weather.wav") },
        Window { prompt: model.vocab.encode(HELLO), ..plain("kitchen.opus") },
    ]
}

fn texts(heard: &[Heard]) -> Vec<String> {
    let text = |heard: &Heard| {
        String::from_utf8(heard.segments.iter().flat_map(|segment| segment.text()).collect()).unwrap()
    };
    heard.iter().map(text).collect()
}

/// The log probabilities of the likely tokens at each step of a given transcript.
fn forced(engine: &mut Batched, samples: Vec<f32>) -> Vec<f32> {
    let special = engine.model.vocab.special.clone();
    let opening = [special.start, special.start + 1, special.transcribe, special.no_timestamps];
    let tokens = [&opening[..], &engine.model.vocab.encode(HELLO)].concat();
    engine.encode(&[(0, &Window::plain(samples))], engine.about.folding).unwrap();
    let step = |position: usize| {
        let feed =
            Feed { slot: 0, position, tokens: &tokens[position..=position], opening: false, sampling: true };
        let scores = engine.backend.decode(&[feed]).unwrap().remove(0);
        assert_eq!(scores.text[scores.best_text as usize], scores.best_text_logit);
        scores.text.into_iter().map(move |logit| logit - scores.text_total)
    };
    (0..tokens.len()).map(step).skip(opening.len() - 1).flatten().collect()
}

/// The root mean square difference, over the tokens that have a chance.
fn distance(reference: &[f32], other: &[f32]) -> f32 {
    let likely: Vec<f32> =
        reference.iter().zip(other).filter(|(a, _)| **a > -3.0).map(|(a, b)| (a - b).powi(2)).collect();
    (likely.iter().sum::<f32>() / likely.len() as f32).sqrt()
}

#[cfg(target_arch = "x86_64")]
#[test]
fn tuned_kernels_stay_close_to_ggml() {
    let model = Model::tiny();
    let scores =
        |kernels| forced(&mut engine(&model, &[("engine.kernels", kernels)]), speech("samples/hello.ogg"));
    let reference = scores("ggml");
    for kernels in ["avx2", "auto"] {
        let distance = distance(&reference, &scores(kernels));
        println!("{kernels}: {distance}");
        assert!(distance < 0.25, "{kernels}: {distance}");
    }
}

#[test]
fn folding_stays_close_to_the_full_window() {
    let model = Model::tiny();
    let scores = |fold| {
        forced(
            &mut engine(&model, &[("engine.kernels", "ggml"), ("engine.fold_padding", fold)]),
            speech("samples/hello.ogg"),
        )
    };
    let distance = distance(&scores("false"), &scores("true"));
    assert!(distance > 0.0 && distance < 0.4, "{distance}");
}

#[test]
fn a_model_that_must_detect_unfolded_still_folds_a_given_language() {
    let model = Model::tiny();
    let given = Window::plain(speech("tests/fixtures/weather.wav"));
    let windows = [Window { languages: Vec::new(), ..given.clone() }, given];
    let mut engine = engine(&model, &[]);
    let [never, mixed, always] = [Folding::Never, Folding::LanguageGiven, Folding::Always].map(|folding| {
        engine.about.folding = folding;
        hear_all(&mut engine, &windows).unwrap().iter().map(|heard| heard.no_speech).collect::<Vec<_>>()
    });
    let near = |a: f32, b: f32| (a / b - 1.0).abs() < 1e-3;
    assert!(near(mixed[0], never[0]) && near(mixed[1], always[1]), "{never:?} {mixed:?} {always:?}");
    assert!(!near(never[0], always[0]), "{never:?} {always:?}");
}

#[test]
fn a_row_does_not_depend_on_its_batch_or_its_slot() {
    let model = Model::tiny();
    let windows = mixed_batch(&model);
    for kernels in ["auto", "ggml"] {
        let mut engine = engine(&model, &[("engine.kernels", kernels)]);
        let together = texts(&hear_all(&mut engine, &windows).unwrap());
        for (text, word) in together.iter().zip(["recording", "platform", "windy", "garden"]) {
            assert!(text.contains(word), "{kernels}: {text}");
        }
        let alone: Vec<Heard> =
            windows.chunks(1).flat_map(|window| hear_all(&mut engine, window).unwrap()).collect();
        assert_eq!(together, texts(&alone), "{kernels}");
    }
}

#[test]
fn a_short_row_leaves_first_and_its_place_is_refilled() {
    let model = Model::tiny();
    let windows: Vec<_> = (0..).zip(mixed_batch(&model).into_iter().map(Arc::new)).collect();
    let mut engine = engine(&model, &[("batch.max_inflight", "1")]);
    engine.start(&windows[..3]).unwrap();
    assert_eq!(engine.start(&windows[3..]), Err(Fault::OutOfMemory));
    let next =
        |engine: &mut Batched| std::iter::repeat_with(|| engine.step(Turn::All)).flatten().next().unwrap();
    assert_eq!(next(&mut engine).0, 2);
    engine.start(&windows[3..]).unwrap();
    engine.cancel(0);
    assert_eq!(next(&mut engine).0, 1);
    assert!(texts(&[next(&mut engine).1.unwrap()])[0].contains("garden"));
    assert!(engine.slots.iter().all(Option::is_none));
}

#[test]
fn a_bulk_window_waits_out_short_turns_and_is_heard_the_same() {
    let (model, samples) = (Model::tiny(), speech("samples/hello.ogg"));
    let (mut engine, plain) = (engine(&model, &[]), Window::plain(samples));
    engine.start(&[(0, Window { bulk: true, ..plain.clone() }.into())]).unwrap();
    assert!(engine.step(Turn::All).is_empty());
    engine.start(&[(1, plain.into())]).unwrap();
    let mut next = |turn| std::iter::repeat_with(|| engine.step(turn)).flatten().next().unwrap();
    let (short, bulk) = (next(Turn::Short), next(Turn::All));
    assert_eq!((short.0, bulk.0, short.1.unwrap()), (1, 0, bulk.1.unwrap()));
}

#[test]
fn the_backends_align_alike() {
    let model = Model::tiny();
    let window = Window { align: true, ..Window::plain(speech("tests/fixtures/weather.wav")) };
    let [tuned, stock] = ["auto", "ggml"].map(|kernels| {
        // In the second slot, so that a wrong offset into the caches shows.
        let windows = [Window::plain(speech("tests/fixtures/train.opus")), window.clone()];
        let heard = hear_all(&mut engine(&model, &[("engine.kernels", kernels)]), &windows).unwrap();
        heard[1].tokens().map(|spoken| spoken.time.clone().unwrap().start).collect::<Vec<_>>()
    });
    assert!(tuned.is_sorted() && tuned[tuned.len() - 1] > 2.0, "{tuned:?}");
    assert!(tuned.iter().zip(&stock).all(|(a, b)| (a - b).abs() < 0.11), "{tuned:?} {stock:?}");
}

/// Equal windows finish in the same step, and are aligned in one pass.
#[test]
fn word_times_are_the_same_in_a_batch_and_beside_the_steps() {
    let model = Model::tiny();
    let window =
        |name: &str| Window { align: true, ..Window::plain(speech(&format!("tests/fixtures/{name}"))) };
    let windows = ["weather.wav", "train.opus", "weather.wav"].map(window);
    let mut engine = engine(&model, &[]);
    let alone: Vec<Heard> =
        windows.chunks(1).flat_map(|window| hear_all(&mut engine, window).unwrap()).collect();
    assert!(alone.iter().flat_map(Heard::tokens).all(|spoken| spoken.time.is_some()));
    engine.is_gpu = true;
    let prepared = windows
        .map(|window| Window { spectrogram: Some(engine.mel.spectrogram(&window.samples).into()), ..window });
    assert_eq!(hear_all(&mut engine, &prepared).unwrap(), alone);
}

#[test]
#[ignore = "needs a GPU build; scripts/check-vulkan runs it"]
fn the_gpu_hears_what_the_cpu_hears() {
    let model = Model::tiny();
    let windows: Vec<_> =
        mixed_batch(&model).into_iter().map(|window| Window { align: true, ..window }).collect();
    let [cpu, gpu] = ["cpu", "gpu"].map(|device| {
        let mut engine = engine(&model, &[("engine.kernels", "ggml"), ("engine.device", device)]);
        let heard = hear_all(&mut engine, &windows).unwrap();
        println!("{}: {:?}", engine.about.device, texts(&heard));
        let segments = heard.iter().flat_map(|heard| &heard.segments);
        let onsets = heard.iter().flat_map(Heard::tokens).map(|spoken| spoken.time.clone().unwrap().start);
        (
            segments.map(|segment| (segment.start, segment.end, segment.text())).collect::<Vec<_>>(),
            onsets.collect::<Vec<_>>(),
        )
    });
    assert_eq!(cpu.0, gpu.0);
    assert!(cpu.1.iter().zip(&gpu.1).all(|(a, b)| (a - b).abs() < 0.11), "{:?} {:?}", cpu.1, gpu.1);
}
