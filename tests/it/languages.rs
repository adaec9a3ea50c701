//! Recordings in more than one language.

use crate::common::media::pcm;
use crate::common::*;

#[tokio::test]
async fn an_opening_in_another_language_is_named_and_mixed_transcribes_both() {
    let nats = Nats::plain().await;
    let (_worker, client) =
        (Worker::real(&nats, &["model.name=openai/whisper-base"]).await, nats.client().await);
    let audio = bin(&wav(&[weather_pcm(), vec![0; 16_000], pcm("-i german.opus")].concat()));
    let [one, mixed, given] = &ask_all(
        &client,
        ["auto", "Mixed", "ger"].map(|language| json!({"audio": audio, "language": language})),
    )
    .await[..] else {
        unreachable!()
    };
    let warning = one["warnings"][0].as_str().unwrap_or_default();
    assert!(warning.contains("from 0.") && warning.contains("\"en\"") && warning.contains("mixed"), "{one}");
    assert!(one["language"] == "de" && words(&one["text"]).contains("guten morgen"), "{one}");
    assert!((0.5..0.9).contains(&one["language_probability"].as_f64().unwrap()), "{one}");

    let said = |language: &str| {
        let chunks = list(&mixed["chunks"]).iter().filter(|chunk| chunk["language"] == language);
        chunks.map(|chunk| words(&chunk["text"])).collect::<Vec<_>>().join(" ")
    };
    assert!(
        said("en") == WEATHER && said("de").contains("guten morgen") && mixed["warnings"] == json!([]),
        "{mixed}"
    );
    assert!(given["language"] == "de" && given.get("language_probability").is_none(), "{given}");
}
