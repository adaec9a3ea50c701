//! Credentials, TLS, reply subjects and the shipped permissions.

use async_nats::{ConnectOptions, Event};
use base64::prelude::*;
use futures_util::StreamExt;
use nkeys::KeyPair;
use tempfile::TempDir;

use crate::common::*;

/// A worker and the command line get in with `right`, and a worker with `wrong` says why it does not.
async fn check_login(nats: &Nats, right: &[&str], wrong: &[&str], cause: &str, secrets: &[&str]) {
    let mut outsider = Worker::spawn_fake(&nats.url(), 0, &[wrong, &["log.level=trace"]].concat()).await;
    let worker = Worker::fake(nats, 0, &[right, &["log.level=trace"]].concat()).await;
    let (worked, text, errors) = run(command(right)
        .env("WHISPERQ_NATS__URL", nats.url())
        .arg("transcribe")
        .arg(fixture_path("weather.wav")));
    assert!(worked && text.trim() == (weather_pcm().len() / 2).to_string(), "{errors}");
    outsider.logs("trouble with NATS").await;
    until(cause, async || outsider.log().to_lowercase().contains(cause)).await;
    assert_eq!(outsider.get("/readyz").await.0, 503);
    let logs = worker.log() + &outsider.log() + &errors;
    assert!(secrets.iter().all(|secret| !logs.contains(secret)));
}

fn file_setting(folder: &TempDir, key: &str, content: &str) -> String {
    let path = folder.path().join(fastrand::u64(..).to_string());
    std::fs::write(&path, content).unwrap();
    format!("{key}={}", path.display())
}

#[tokio::test]
async fn a_token_or_a_password_gets_in_from_a_setting_a_file_or_the_url() {
    let folder = TempDir::new().unwrap();
    let nats = Nats::start("authorization { token: \"sesame\" }").await;
    for right in [
        file_setting(&folder, "nats.token_file", "sesame\r\n"),
        format!("nats.url=nats://sesame@127.0.0.1:{}", nats.port),
    ] {
        check_login(&nats, &[&right], &["nats.token=barley"], "authorization", &["sesame", "barley"]).await;
    }
    let nats = Nats::start("authorization { user: ali, password: \"open@sesame\" }").await;
    let from_file = file_setting(&folder, "nats.password_file", "open@sesame\n");
    let in_url = format!("nats.url=nats://ali:open%40sesame@127.0.0.1:{}", nats.port);
    for right in [&["nats.user=ali", &from_file][..], &[&in_url]] {
        check_login(
            &nats,
            right,
            &["nats.user=ali", "nats.password=barley"],
            "authorization",
            &["sesame", "barley"],
        )
        .await;
    }
}

#[tokio::test]
async fn an_nkey_gets_in() {
    let folder = TempDir::new().unwrap();
    let known = KeyPair::new_user();
    let nats = Nats::start(&format!("authorization {{ users: [{{ nkey: {} }}] }}", known.public_key())).await;
    let seed = known.seed().unwrap();
    let other = KeyPair::new_user().seed().unwrap();
    check_login(
        &nats,
        &[&file_setting(&folder, "nats.nkey_file", &seed)],
        &[&format!("nats.nkey={other}")],
        "authorization",
        &[&seed, &other],
    )
    .await;
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, claims: Value) -> String {
    let body = json!({"iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "name": "test", "nats": claims});
    let signed = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), body]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

#[tokio::test]
async fn a_creds_file_gets_in() {
    let folder = TempDir::new().unwrap();
    let operator = KeyPair::new_operator();
    let account = KeyPair::new_account();
    let user = KeyPair::new_user();
    let limits = json!({"subs": -1, "data": -1, "payload": -1, "conn": -1, "wildcards": true});
    let nats = Nats::start(&format!(
        "operator: {}\nresolver: MEMORY\nresolver_preload: {{ {}: {} }}",
        jwt(&operator, &operator, json!({"type": "operator", "version": 2})),
        account.public_key(),
        jwt(&operator, &account, json!({"type": "account", "version": 2, "limits": limits})),
    ))
    .await;
    let seed = user.seed().unwrap();
    let creds = |issuer: &KeyPair| {
        let token =
            jwt(issuer, &user, json!({"type": "user", "version": 2, "subs": -1, "data": -1, "payload": -1}));
        let block =
            |name: &str, text: &str| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n\n");
        file_setting(
            &folder,
            "nats.creds_file",
            &(block("NATS USER JWT", &token) + &block("USER NKEY SEED", &seed)),
        )
    };
    check_login(&nats, &[&creds(&account)], &[&creds(&KeyPair::new_account())], "authorization", &[&seed])
        .await;
}

#[tokio::test]
async fn tls_checks_both_sides() {
    let folder = certificates();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let files = format!(
        "cert_file: {:?}, key_file: {:?}, ca_file: {:?}",
        path("server.pem"),
        path("server.key"),
        path("ca.pem")
    );
    let nats = Nats::start(&format!("tls {{ {files}, verify: true }}")).await;
    let [ca, stranger, certificate, key] =
        [("ca", "ca.pem"), ("ca", "stranger.pem"), ("cert", "client.pem"), ("key", "client.key")]
            .map(|(key, name)| format!("nats.tls_{key}={}", path(name)));
    check_login(&nats, &[&ca, &certificate, &key], &[&stranger, &certificate, &key], "certificate", &[])
        .await;
    check_login(&nats, &[&ca, &certificate, &key], &[&ca], "cannot connect", &[]).await;

    if nats.is_at_least((2, 10)) {
        let nats = Nats::start(&format!("tls {{ {files}, handshake_first: true }}")).await;
        check_login(&nats, &[&ca, "nats.tls_first=true"], &[&ca], "expected info", &[]).await;
    }
}

#[tokio::test]
async fn a_worker_publishes_only_under_the_reply_prefixes() {
    let nats = Nats::jetstream().await;
    let worker = Worker::fake(&nats, 0, &["nats.reply_prefixes=_INBOX,app."]).await;
    let jobs = Jobs::new(nats.client().await);
    let mut seen = jobs.client.subscribe("*.trap").await.unwrap();
    for reply in ["$KV.whisperq-results.victim", "whisperq.jobs.victim", "other.trap", "app.trap"] {
        jobs.client
            .publish_with_reply("whisperq.transcribe", reply, pack(&hum_request(2000)).into())
            .await
            .unwrap();
    }
    assert_eq!(seen.next().await.unwrap().subject.as_str(), "app.trap");
    for subject in ["$JS.API.STREAM.DELETE.whisperq-jobs", "_INBOX.a b", "_INBOX.>"] {
        let seq = jobs
            .try_submit(
                &format!("j{}", subject.len()),
                pack(&hum_request(2000)),
                &[("Whisperq-Reply-To", subject)],
            )
            .await
            .unwrap();
        assert!(
            jobs.result(&format!("j{}", subject.len()), seq).await["warnings"][0]
                .as_str()
                .unwrap()
                .contains(subject)
        );
    }
    jobs.drained().await;
    assert_eq!((worker.metric("refused_subjects").await, jobs.stored("victim").await), (6.0, None));
}

async fn guarded() -> Nats {
    Nats::guarded(&format!("max_payload: 20000\n{PERMISSIONS}")).await
}

#[tokio::test]
async fn the_shipped_permissions_are_enough() {
    let nats = guarded().await;
    let has_newer_subjects = nats.is_at_least((2, 14));
    check_permissions(nats).await;
    for is_on in [true, false].into_iter().filter(|_| has_newer_subjects) {
        let flags = format!("feature_flags {{ js_ack_fc_v2: {is_on} }}");
        check_permissions(Nats::guarded(&format!("max_payload: 20000\n{flags}\n{PERMISSIONS}")).await).await;
    }
}

async fn check_permissions(nats: Nats) {
    let login = ["nats.user=worker", "nats.password=w", "jobs.audio_ttl_s=8", "jobs.enabled=true"];
    let full = Worker::fake(&nats, 0, &[&login[..], &["queue.max_depth=1"]].concat()).await;
    let client = nats.caller().await;
    let jobs = Jobs::new(client.clone());
    let _blocker = ask_later(&client, hum_request(HANGS));
    full.holds(1).await;
    let _idle = Worker::fake(&nats, 0, &login).await;
    while full.metric("handoffs").await == 0.0 {
        assert_eq!(ask(&client, hum_request(2000)).await["text"], "2000");
    }
    client.request("$SRV.PING.whisperq", "".into()).await.unwrap();

    let mut watch =
        jobs.jetstream.get_key_value("whisperq-results").await.unwrap().watch("big").await.unwrap();
    for name in ["sound", "sound", "forgotten"] {
        jobs.upload(name, &wav(&vec![9; 3_000_000])).await;
    }
    let items = [vec![json!({"object": "sound", "delete_after": true})], vec![hum(9); 200]].concat();
    let request = json!({"items": items});
    for id in ["big", "big"] {
        let seq =
            eventually("the id to be free", async || jobs.try_submit(id, pack(&request), &[]).await.ok())
                .await;
        assert_eq!(jobs.follow(&jobs.result(id, seq).await).await["results"][0]["duration"], 93.75);
    }
    assert_eq!(watch.next().await.unwrap().unwrap().key, "big");
    until("the audio to go", async || !jobs.has_audio("sound").await && !jobs.has_audio("forgotten").await)
        .await;
    jobs.submit("slow", hum_request(HANGS)).await;
    jobs.reaches("slow", "running").await;
    jobs.submit("unwanted", hum_request(2000)).await;
    for id in ["unwanted", "slow"] {
        assert_eq!(cancel(&client, id).await["cancelled"], true);
        jobs.reaches(id, "failed").await;
    }
    assert!(!nats.process.log().contains("Violation"), "{}", nats.process.log());
}

#[tokio::test]
async fn a_worker_that_lacks_a_permission_logs_it_once_and_does_without() {
    let lacking = ["whisperq.cancel.>", "$JS.API.STREAM.PURGE.KV_whisperq-attempts"];
    // The worker's permissions come first in the file.
    let config =
        lacking.iter().fold(PERMISSIONS.to_owned(), |config, subject| config.replacen(subject, "unused", 1));
    let nats = Nats::guarded(&config).await;
    let worker = Worker::fake(&nats, 0, &AS_WORKER).await;
    let jobs = Jobs::new(nats.caller().await);
    let client =
        whisperq::client::Client::connect(&format!("nats://caller:c@127.0.0.1:{}", nats.port)).await.unwrap();
    let file = wav(&vec![9; 3_200_000]);
    for _ in 0..3 {
        let job = client.submit(&file[..], &Default::default()).await.unwrap();
        assert_eq!(client.wait(&job).await.unwrap().duration, 100.0);
        assert_eq!(client.transcribe(&file[..], &Default::default()).await.unwrap().duration, 100.0);
    }
    assert_eq!((jobs.chunks().await, worker.get("/readyz").await.0), (0, 200));
    let logged: String = worker.log().lines().filter(|line| line.contains("lacks a permission")).collect();
    assert!(lacking.iter().all(|subject| logged.matches(subject).count() == 1), "{logged}");
}

#[tokio::test]
async fn the_shipped_permissions_are_tight() {
    let nats = guarded().await;
    let both = [
        "$JS.API.STREAM.DELETE.whisperq-jobs",
        "$JS.API.STREAM.PURGE.whisperq-jobs",
        "$JS.API.STREAM.UPDATE.KV_whisperq-results",
        "$JS.API.STREAM.CREATE.other",
        "$KV.other.a",
        "orders.new",
    ];
    let caller = [
        "$KV.whisperq-results.a",
        "$KV.whisperq-attempts.a",
        "$O.whisperq-replies.M.a",
        "whisperq.internal.v1.room",
        "$JS.ACK.whisperq-jobs.workers.1",
        "$JS.ACK._.account.whisperq-jobs.workers.1",
        "$JS.API.STREAM.MSG.DELETE.whisperq-jobs",
        "$JS.API.CONSUMER.MSG.NEXT.whisperq-jobs.workers",
        "_INBOX.a",
    ];
    let worker = [
        "whisperq.jobs.a",
        "whisperq.transcribe",
        "$O.whisperq-audio.C.a",
        "$JS.API.CONSUMER.DELETE.whisperq-jobs.workers",
        "$JS.API.CONSUMER.CREATE.OBJ_whisperq-audio",
    ];
    for (user, publishes, subscribes) in [
        ("caller", &caller[..], &[">", "whisperq.transcribe", "whisperq.jobs.>", "whisperq.internal.>"]),
        ("worker", &worker, &[">", "_INBOX.>", "$KV.>", "orders.>"]),
    ] {
        let (sender, mut events) = tokio::sync::mpsc::unbounded_channel();
        let options = ConnectOptions::with_user_and_password(user.into(), user[..1].into()).event_callback(
            move |event| {
                if let Event::ServerError(error) = event {
                    let _ = sender.send(error.to_string().to_lowercase());
                }
                std::future::ready(())
            },
        );
        let client = options.connect(nats.url()).await.unwrap();
        let mut refused = async |subject: &str| {
            let error = tokio::time::timeout(PATIENCE / 10, events.recv())
                .await
                .unwrap_or_else(|_| panic!("the {user} may use {subject}"))
                .unwrap();
            assert!(error.contains("violation") && error.contains(&subject.to_lowercase()), "{error}");
        };
        for subject in both.iter().chain(publishes) {
            client.publish(*subject, "".into()).await.unwrap();
            refused(subject).await;
        }
        for subject in subscribes {
            let _subscription = client.subscribe(*subject).await.unwrap();
            refused(subject).await;
        }
    }
}
