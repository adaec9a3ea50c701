//! Both networks, at small sizes with random weights, against PyTorch. `make_speakers_reference.py` writes the files.

use std::f64::consts::TAU;
use std::sync::Arc;

use super::archive::Archive;
use super::engine::{Networks, Source};
use super::features::{Banks, standardised};
use super::pieces::softmax;
use crate::ggml::Device;
use crate::ops::cpu::kernels::{InstructionSet, Kernels};

#[derive(serde::Deserialize)]
struct Reference {
    classes: Vec<Vec<f32>>,
    prints: Vec<Vec<f32>>,
}

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../tests/fixtures/speakers/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn sound(samples: usize, pitch: f64) -> Vec<f32> {
    let sample = |time: f64| {
        let chirp = (TAU * pitch * time * (1.0 + 3.0 * time)).sin() * (1.2 + (9.0 * time).sin());
        let comb: f64 =
            (1..131).map(f64::from).map(|line| (TAU * 61.0 * line * time + line * line).sin()).sum();
        (0.1 * chirp + 0.002 * comb + 0.01) as f32
    };
    (0..samples).map(|at| sample(at as f64 / 16_000.0)).collect()
}

/// The root of the mean squared error, as a share of the difference between the two expected results.
fn error(found: &[Vec<f32>], expected: &[Vec<f32>]) -> f32 {
    let distance = |a: &[f32], b: &[f32]| {
        assert_eq!(a.len(), b.len());
        a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
    };
    distance(&found.concat(), &expected.concat()) / distance(&expected[0], &expected[1])
}

fn check(load: impl Fn(Source) -> Networks, tolerance: f32) {
    let reference: Reference = serde_json::from_slice(&fixture("reference.json")).unwrap();
    let [segmentation, embedding] =
        ["segmentation.pt", "embedding.pt"].map(|name| Archive::read(&fixture(name)).unwrap());
    let pool = Arc::new(rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap());
    let mut networks = load(Source { segmentation: &segmentation, embedding: &embedding, pool: &pool });
    let windows = [140.0, 310.0].map(|pitch| standardised(&sound(12_000, pitch), 12_000));
    let logits = networks.segmentation.run(&windows).unwrap();
    let classes =
        Vec::from_iter(logits.iter().map(|logits| logits.as_chunks().0.iter().flat_map(softmax).collect()));
    // A piece of another length lies between the two, and must not disturb them.
    let pieces = [(11_440, 140.0), (5000, 200.0), (11_440, 310.0)]
        .map(|(samples, pitch)| Banks::new().of(&sound(samples, pitch)));
    let mut prints = networks.embedding.run(&pieces).unwrap();
    prints.remove(1);
    let errors = [error(&classes, &reference.classes), error(&prints, &reference.prints)];
    assert!(errors.iter().all(|error| *error < tolerance), "{errors:?}");
    // A window of full length has the largest graph.
    assert_eq!(networks.segmentation.run(&[standardised(&[], 160_000)]).unwrap()[0].len(), 589 * 7);
}

#[test]
fn the_tuned_kernels_give_what_pytorch_does() {
    for kernels in Kernels::tuned().filter_map(InstructionSet::choose) {
        check(|source| kernels.dispatch(source).unwrap(), 0.03);
    }
}

#[test]
fn the_graphs_give_what_pytorch_does() {
    check(|source| source.as_graphs(&Device::open(None, 1).unwrap()).unwrap(), 0.01);
}
