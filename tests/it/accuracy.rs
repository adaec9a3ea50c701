//! Word errors on a small synthetic set, which `tests/fixtures/make_accuracy_set.py` made.

use crate::common::*;

/// `whisper-base` has 15.9% to 18.2%, by kernels and options. A word is 0.57 points.
const MAX_WORD_ERROR_RATE: f64 = 19.5;

#[tokio::test]
async fn word_errors_have_not_risen() {
    let nats = Nats::plain().await;
    let _worker = Worker::real(&nats, &["model.name=openai/whisper-base"]).await;
    for flags in [&[][..], &["--word-timestamps", "--detect"]] {
        let mut bench = command(&[&format!("nats.url={}", nats.url())]);
        let (_, report, errors) =
            run(bench.args(["bench", "--json"]).arg(fixture_path("accuracy/manifest.tsv")).args(flags));
        let report: Value = serde_json::from_str(&report).expect(&errors);
        assert!(report["word_error_rate"].as_f64().unwrap() <= MAX_WORD_ERROR_RATE, "{report:#}");
    }
}
