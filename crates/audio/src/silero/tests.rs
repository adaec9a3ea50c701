use super::*;

pub fn makers_file() -> Vec<u8> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/voice-model");
    let path = std::process::Command::new(script).output().unwrap().stdout;
    std::fs::read(str::from_utf8(&path).unwrap().trim()).unwrap()
}

#[test]
fn probabilities_do_not_depend_on_how_the_samples_are_divided() {
    let model = Arc::new(Silero::read(&makers_file()).unwrap());
    let speech = crate::samples(&include_bytes!("../../../../tests/fixtures/weather.wav")[..]).unwrap();
    let faint: Vec<f32> = speech.iter().map(|sample| sample / 100.0).collect();
    let samples = [&faint[..], &[0.0; 3 * FRAME], &speech, &vec![0.0; 2 * BATCH * FRAME], &speech].concat();
    let whole = Detector::new(model.clone()).push(&samples);
    assert_eq!(whole.len(), samples.len() / FRAME);
    assert!(whole.contains(&0.0) && whole.iter().filter(|probability| **probability > 0.9).count() > 100);
    for size in [1, 333, FRAME, 4 * FRAME, 11 * FRAME + 1, BATCH * FRAME - 1, BATCH * FRAME + 1] {
        let mut detector = Detector::new(model.clone());
        let divided: Vec<f32> = samples.chunks(size).flat_map(|samples| detector.push(samples)).collect();
        assert_eq!(divided, whole, "{size}");
    }
}
