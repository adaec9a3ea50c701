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

#[tokio::test]
async fn a_prompt_in_english_does_not_turn_german_into_english() {
    let nats = Nats::plain().await;
    let (_worker, client) =
        (Worker::real(&nats, &["model.name=openai/whisper-base"]).await, nats.client().await);
    let prompt = "Hello, how are you doing today? I hope that you are well. Let us begin.";
    let request =
        |language| json!({"audio": bin(&fixture("german.opus")), "language": language, "prompt": prompt});
    for reply in ask_all(&client, ["de", "auto"].map(request)).await {
        assert!(words(&reply["text"]).contains("guten morgen"), "{reply}");
    }
}
