//! Two Whisper models in one worker, and keywords as their prompt.

use crate::common::*;

const BASE: &str = "openai/whisper-base";
const TINY: &str = "openai/whisper-tiny";

#[tokio::test]
async fn a_request_chooses_among_the_models_and_each_is_shown() {
    let nats = Nats::plain().await;
    let worker = Worker::real(&nats, &[&format!("model.also={BASE}, {TINY}")]).await;
    let (client, audio) = (nats.client().await, bin(&fixture("weather.wav")));
    let names = [json!(null), json!("Whisper-Base"), json!(BASE), json!("whisper-1"), json!("large")];
    let replies = ask_all(&client, names.map(|name| json!({"audio": audio, "model": name}))).await;
    for (reply, (model, warnings)) in
        replies.iter().zip([(TINY, 0), (BASE, 0), (BASE, 0), (TINY, 0), (TINY, 1)])
    {
        assert!(reply["model"] == model && list(&reply["warnings"]).len() == warnings, "{reply}");
        assert_eq!(words(&reply["text"]), WEATHER);
    }
    let audio_s =
        async |model: &str| worker.metric(&format!("model_audio_seconds_total{{model=\"{model}\"")).await;
    assert!((audio_s(TINY).await / audio_s(BASE).await - 1.5).abs() < 0.01);

    let cli = |arguments: &[&str]| run(command(&[&format!("nats.url={}", nats.url())]).args(arguments)).1;
    let status: Value = serde_json::from_str(&cli(&["status", "--json"])).unwrap();
    assert!(status[0]["model"] == TINY && status[0]["models"] == json!([TINY, BASE]), "{status}");
    let file = fixture_path("weather.wav").display().to_string();
    assert!(cli(&["transcribe", "--format=json", "--model=whisper-base", &file]).contains(BASE));

    let mut gateway = Process::spawn(
        command(&[&format!("nats.url={}", nats.url())]).args(["gateway", "--listen=127.0.0.1:0"]),
    );
    let address = gateway.logs("listening for HTTP address=").await;
    let listed = eventually("the list", async || {
        serde_json::from_str::<Value>(&get(&address, "/v1/models").await.1).ok()?.get("data").cloned()
    });
    let ids: Vec<Value> = list(&listed.await).iter().map(|model| model["id"].clone()).collect();
    assert_eq!(ids, [TINY, BASE, "whisper-1"]);
}

#[tokio::test]
async fn keywords_are_whispers_prompt_and_have_limits() {
    let nats = Nats::plain().await;
    let (_worker, client) = (Worker::real(&nats, &[]).await, nats.client().await);
    let with = async |field: &str, value: Value| {
        ask(&client, json!({"audio": bin(&fixture("kitchen.opus")), "language": "en", field: value})).await
    };
    let (plain, prompted) =
        (with("keywords", json!([])).await, with("prompt", json!("Ada Lovelace, NATS.")).await);
    assert_ne!(plain["chunks"], prompted["chunks"]);
    for keywords in
        [json!(["Ada Lovelace", " NATS ", ""]), json!("Ada Lovelace,NATS"), json!("Ada Lovelace\r\nNATS\r\n")]
    {
        assert_eq!(with("keywords", keywords).await["chunks"], prompted["chunks"]);
    }
    let many = with("keywords", json!(vec!["Lovelace"; 200])).await;
    assert!(many["warnings"][0].as_str().unwrap().contains("of 200 keywords fit"), "{many}");
    for (keywords, code) in [
        (json!(vec!["a"; 201]), "too_large"),
        (json!(["é".repeat(101)]), "too_large"),
        (json!([{"a": 1}]), "bad_request"),
    ] {
        assert_eq!(with("keywords", keywords).await["error"]["code"], code);
    }
}
