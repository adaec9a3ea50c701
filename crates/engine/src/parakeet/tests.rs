//! The back ends against Transformers and one another, on a small generated checkpoint.

use std::sync::LazyLock;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use whisperq_model::{Engine, FeatureExtractor, Finished, SpeechModel, StepScope, TokenId, Window, WindowId};

use super::engine::{Attempt, Parakeet};
use super::features::Mel;
use super::model::frames::MAX_FRAMES;
use super::model::keywords::Keywords;
use super::search::{Bias, Emission, Search};
use super::*;
use crate::checkpoint::Conversion;
use crate::common::ModelSettings;
use crate::ops::cpu::kernels::Kernels;
use crate::{Freshness, Prepared};

/// The generated checkpoint's, with the blank after them.
const TOKENS: [&str; 20] = [
    "<unk>", "▁", "a", "n", "e", "l", "s", "▁An", "▁an", "na", "ne", "▁A", "▁all", ".", "N", "A", "▁n",
    "▁el", "'", "▁us",
];

/// Written by `tests/fixtures/make_parakeet_reference.py`.
#[derive(serde::Deserialize)]
struct Reference {
    config: Value,
    /// Each one's name, shape, seed, centre and spread.
    tensors: Vec<(String, Vec<usize>, u64, f32, f32)>,
    samples: usize,
    mel: Vec<(usize, Vec<f32>)>,
    encoded: Vec<(usize, Vec<f32>)>,
    /// Each one's token, frame and duration.
    emissions: Vec<(TokenId, usize, usize)>,
}

static REFERENCE: LazyLock<Reference> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../../../tests/fixtures/parakeet.json")).unwrap());

fn noise(seed: u64, index: usize) -> f32 {
    let x = (seed << 32) + index as u64;
    let x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    (x >> 40) as f32 / (1 << 24) as f32 - 0.5
}

/// `change` gets the configuration, and `omitted` names a tensor to leave out.
fn prepare(change: impl FnOnce(&mut Value), omitted: &str) -> Result<Arc<Model>> {
    let folder = tempfile::tempdir()?;
    let mut config = REFERENCE.config.clone();
    change(&mut config);
    let vocab: serde_json::Map<_, _> = (0..).zip(TOKENS).map(|(id, text)| (text.into(), json!(id))).collect();
    let tokenizer = json!({"model": {"vocab": vocab}, "added_tokens": [{"id": 20, "content": "<blank>"}]});
    let tensors = REFERENCE.tensors.iter().filter(|tensor| tensor.0 != omitted);
    let tensors = tensors.map(|(name, shape, seed, centre, spread)| {
        let values = (0..shape.iter().product()).map(|index| noise(*seed, index) * spread + centre);
        (name, shape, values.collect::<Vec<f32>>())
    });
    let tensors: Vec<_> = tensors.collect();
    let views = tensors.iter().map(|(name, shape, values)| {
        (name, TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values)).unwrap())
    });
    std::fs::write(folder.path().join("model.safetensors"), safetensors::serialize(views, None)?)?;
    std::fs::write(folder.path().join("config.json"), config.to_string())?;
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string())?;
    let name = folder.path().display().to_string();
    let settings = ModelSettings { name, revision: String::new(), cache_dir: folder.path().into() };
    Prepared::new(&settings, Freshness::Cached)?;
    Ok(Model::convert(&Conversion::new(&settings, folder.path().into())?)?.into())
}

fn model() -> Arc<Model> {
    static MODEL: LazyLock<Arc<Model>> = LazyLock::new(|| prepare(|_| {}, "").unwrap());
    MODEL.clone()
}

fn engine(kernels: Kernels) -> Parakeet {
    Parakeet::load(model(), Device::open(Some(false), 2).unwrap(), &Settings::tiny(kernels)).unwrap()
}

/// With the padding and the products that it would have on CUDA.
fn as_on_cuda() -> Parakeet {
    let mut engine = engine(Kernels::Ggml);
    let device = Device::posing_as_cuda();
    let mut graphs = graph::Graphs::load(model(), device, &engine.pool, &mut engine.info).unwrap();

    graphs.pass_frames = 4 * MAX_FRAMES;
    engine.backend = Box::new(graphs);
    engine
}

fn speech() -> Vec<f32> {
    whisperq_audio::samples(&include_bytes!("../../../../tests/fixtures/weather.wav")[..]).unwrap()
}

/// The root mean square difference, as a share of that of the expected values.
fn error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let squares: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / expected.iter().map(|value| value.powi(2)).sum::<f32>()).sqrt()
}

#[test]
fn features_encoder_output_and_tokens_are_those_of_transformers() {
    let spectrogram = Arc::new(Mel::new(128).spectrogram(&speech()[..REFERENCE.samples]));
    for (frame, expected) in &REFERENCE.mel {
        assert!(error(spectrogram.row(*frame), expected) < 2e-3, "frame {frame}");
    }
    // ggml computes in 16 bits, and the tuned kernels in 8.
    for (kernels, tolerance) in
        Kernels::tuned().map(|kernels| (kernels, 0.06)).chain([(Kernels::Ggml, 0.004)])
    {
        let mut engine = engine(kernels);
        let encoded = engine.backend.encode(std::slice::from_ref(&spectrogram)).unwrap().remove(0);
        assert_eq!(encoded.len(), 32 * 128);
        for (frame, expected) in &REFERENCE.encoded {
            let error = error(&encoded[frame * 128..][..128], expected);
            assert!(error < tolerance, "{kernels:?}: frame {frame} is off by {error}");
        }
        let emissions = transducer::decode(
            &engine.model,
            &mut *engine.backend,
            &engine.pool,
            &[(&encoded, Bias::default())],
        );
        let found: Vec<_> =
            emissions.unwrap()[0].iter().map(|it| (it.token, it.frame, it.duration)).collect();
        assert_eq!(found, REFERENCE.emissions, "{kernels:?}");
    }
}

type Running = (WindowId, Arc<Window>);

/// From the shortest to the longest.
fn windows() -> Vec<Running> {
    let samples = speech().repeat(12);
    let lengths = [0, 200, 1500, 20_000, 41_000, 120_000, 123_456, 480_000];
    (0..).zip(lengths).map(|(id, length)| (id, Window::plain(samples[..length].to_vec()).into())).collect()
}

fn run(engine: &mut Parakeet, windows: &[Running]) -> Vec<Finished> {
    engine.start(windows).unwrap();
    let mut outcomes: Vec<_> = (0..100).flat_map(|_| engine.step(StepScope::All)).collect();
    outcomes.sort_by_key(|(id, _)| *id);
    outcomes
}

#[test]
fn a_transcript_does_not_depend_on_its_batch_or_on_being_in_the_background() {
    for kernels in Kernels::tuned() {
        let mut engine = engine(kernels);
        let windows = windows();
        let alone: Vec<_> = windows.chunks(1).flat_map(|window| run(&mut engine, window)).collect();
        assert!(alone[7].1.as_ref().unwrap().tokens().count() > 50);
        assert_eq!(run(&mut engine, &windows), alone);

        let deferred =
            |(id, window): &Running| (*id, Window { background: true, ..(**window).clone() }.into());
        engine.start(&windows.iter().map(deferred).collect::<Vec<_>>()).unwrap();
        assert_eq!(
            (engine.step(StepScope::Foreground), engine.step(StepScope::All)),
            (Vec::new(), Vec::new())
        );
        // One is being encoded and one is waiting, and a request comes between the parts.
        [0, 7].into_iter().for_each(|id| engine.cancel(id));
        engine.start(&windows[..1]).unwrap();
        assert_eq!(engine.step(StepScope::Foreground), alone[..1]);
        assert_eq!(run(&mut engine, &[]), alone[1..7]);
    }
}

#[test]
fn padding_on_a_gpu_changes_nothing() {
    let mut plain = engine(Kernels::Ggml);
    let mut padded = as_on_cuda();
    let spectrograms = plain.spectrograms(&windows().iter().map(Attempt::first).collect::<Vec<_>>());
    let [expected, found] =
        [&mut plain, &mut padded].map(|engine| engine.backend.encode(&spectrograms).unwrap());
    for (found, expected) in found.iter().zip(&expected) {
        assert!(error(found, expected) < 2e-3, "{} frames", expected.len() / 128);
    }
    // The tuned kernels have no padding at all.
    let unpadded = engine(Kernels::Auto).backend.encode(&spectrograms).unwrap();
    assert!(found.iter().zip(&unpadded).all(|(found, expected)| error(found, expected) < 0.06));
}

#[test]
fn the_start_up_check_passes_and_notices_other_audio() {
    let expected = probe::results(&mut engine(Kernels::Ggml), &speech()).unwrap();
    assert_eq!(probe::compare(&expected, &probe::results(&mut as_on_cuda(), &speech()).unwrap()), Ok(()));
    let reversed: Vec<f32> = speech().into_iter().rev().collect();
    assert!(probe::compare(&expected, &probe::results(&mut as_on_cuda(), &reversed).unwrap()).is_err());
}

#[test]
fn an_unfit_checkpoint_is_refused_with_the_cause() {
    let refusal = |path: &str, value: Value, omitted: &str| {
        format!("{:#}", prepare(|config| *config.pointer_mut(path).unwrap() = value, omitted).err().unwrap())
    };
    for (path, value, omitted, cause) in [
        ("/model_type", json!("parakeet_ctc"), "", "parakeet_ctc"),
        ("/encoder_config/subsampling_factor", json!(4), "", "subsampling_factor is 4"),
        ("/encoder_config/num_attention_heads", json!(0), "", "num_attention_heads is 0"),
        ("/encoder_config/intermediate_size", json!(512), "", "config.json implies [512, 256]"),
        ("/vocab_size", json!(21), "joint.head.weight", "joint.head.weight is missing"),
    ] {
        let message = refusal(path, value, omitted);
        assert!(message.contains(cause), "{message}");
    }
    let languages =
        |model: Arc<Model>| model.capabilities().languages.iter().map(|it| it.code()).collect::<Vec<_>>();
    assert_eq!(languages(model()), ["en"]);
    assert_eq!(
        languages(prepare(|config| config["languages"] = json!(["Turkish", "de"]), "").unwrap()),
        ["de", "tr"]
    );
}

/// Searches logits that depend on the frame alone. Each frame lists its likely tokens, and lasts one step.
fn searched(frames: &[Vec<(&str, f32)>], keywords: &[&str]) -> String {
    let model = model();
    let keywords = Keywords::new(
        &keywords.iter().map(|word| word.to_string()).collect::<Vec<_>>(),
        &[],
        &model.spellings,
    );
    let mut search =
        Search::new(&model, Bias { keywords: Some(&keywords), suppressed: &[] }, frames.len(), ());
    loop {
        let logits = |frame: usize| {
            let mut logits = vec![-50.0; model.config.logits()];
            for (text, logit) in &frames[frame] {
                logits[TOKENS.iter().position(|token| token == text).unwrap_or(TOKENS.len())] = *logit;
            }
            logits[TOKENS.len() + 2] = 0.0;
            logits
        };
        let logits: Vec<f32> = search.due().flat_map(|path| logits(path.frame)).collect();
        if logits.is_empty() {
            return search.finish().iter().map(|Emission { text, .. }| &**text).collect();
        }
        search.advance(&logits);
    }
}

#[test]
fn a_keyword_wins_a_close_call_and_only_as_a_whole_word() {
    let said = |gap: f32, next: &'static str| {
        [vec![("▁an", 0.0)], vec![("ne", 0.0), ("na", -gap)], vec![("", 0.0)], vec![(next, 0.0)]]
    };
    assert_eq!(searched(&said(2.0, "."), &[]), " anne.");
    assert_eq!(searched(&said(2.0, "."), &["Anna"]), " Anna.");
    assert_eq!(searched(&said(2.0, ""), &["ANNA", "Ella"]), " ANNA");
    assert_eq!(searched(&said(2.0, "▁all"), &["anna  all"]), " anna all");
    assert_eq!(searched(&said(30.0, "."), &["Anna"]), " anne.");
    assert_eq!(searched(&said(2.0, "l"), &["Anna"]), " annel");
    assert_eq!(searched(&said(2.0, "."), &["Annas"]), " anne.");
    assert_eq!(searched(&said(2.0, "."), &["Anna", "Anne"]), " anne.");
    assert_eq!(searched(&[vec![("▁An", 0.0)], vec![("ne", 0.0), ("na", -1.0)]], &["anna"]), " Anna");
    assert_eq!(
        model().keyword_search(&["Anna".into(), "C++".into()], &["C#".into()]).unwrap().unspellable(),
        [1]
    );
}

#[test]
fn keywords_change_no_word_but_into_a_keyword() {
    let mut changed = 0;
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        // Every other frame begins a word, so that the words of both texts line up.
        let mut frame = |index: usize| {
            let choices: &[&str] =
                if index.is_multiple_of(2) { &["▁an", "▁el", "▁n"] } else { &["a", "ne", "na", "l"] };
            choices.iter().map(|text| (*text, random.f32() * 8.0)).collect::<Vec<_>>()
        };
        let frames: Vec<_> = (0..12).map(&mut frame).collect();
        let keywords = random.choose_multiple(["anna", "anne", "ella", "ell", "na", "anna ell", "annals"], 3);
        let plain = searched(&frames, &[]);
        let favoured = searched(&frames, &keywords);
        assert_eq!(plain.split(' ').count(), favoured.split(' ').count());
        for (_, word) in plain.split(' ').zip(favoured.split(' ')).filter(|(old, new)| old != new) {
            assert!(
                keywords.iter().any(|keyword| keyword.split(' ').any(|part| part == word)),
                "{seed}: {favoured}"
            );
            changed += 1;
        }
    }
    assert!(changed > 100);
}
