//! Downloads, against a stand-in for the hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::common::checkpoint::{self, BASE, Shape};
use crate::common::*;

#[derive(Clone, Copy, PartialEq)]
enum Mood {
    Usual,
    Corrupt,
    /// The hub refuses two requests of three.
    Overloaded,
    /// The hub lies under `/mirror`, and first sends each request on by a relative address.
    Moved,
    Gated,
}

/// The hub wants a token, redirects weights to a store, and hangs up half-way through each of them.
fn respond(mut socket: TcpStream, folder: &Path, mood: Mood, count: usize) {
    let lines: Vec<String> =
        BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header =
        |name: &str| lines.iter().find_map(|line| line.to_lowercase().strip_prefix(name).map(str::to_owned));
    let is_head = lines[0].starts_with("HEAD");
    let path = lines[0].split(' ').nth(1).unwrap();
    let name = path.rsplit('/').next().unwrap();
    let address = socket.local_addr().unwrap();
    let mut send = |status: &str, headers: String, body: &[u8]| {
        let _ = socket.write_all(
            &[
                format!("HTTP/1.1 {status}\r\nconnection: close\r\n{headers}\r\n").as_bytes(),
                if is_head { &[] } else { body },
            ]
            .concat(),
        );
    };
    let empty = |headers: &str| format!("{headers}\r\ncontent-length: 0\r\n");
    match (mood, count % 3) {
        (Mood::Overloaded, 0) => {
            return send("429 Too Many Requests", empty("ratelimit: \"api\";r=0;t=0"), &[]);
        }
        (Mood::Overloaded, 1) => return send("503 Service Unavailable", empty("retry-after: 0"), &[]),
        (Mood::Moved, _) if path.starts_with("/mirror/someone") => {
            return send("307 Temporary Redirect", empty(&format!("location: ../../../../old/{name}")), &[]);
        }
        (Mood::Moved, _) if path.starts_with("/mirror/old/") => {
            return send("307 Temporary Redirect", empty(&format!("location: /new/{name}")), &[]);
        }
        (Mood::Moved, _) if path.starts_with("/mirror") => return send("404 Not Found", empty("x: y"), &[]),
        (Mood::Gated, _) => return send("403 Forbidden", empty("x-error-code: GatedRepo"), &[]),
        _ => {}
    }
    let Ok(mut file) = std::fs::read(folder.join(name)) else {
        return send("404 Not Found", "content-length: 0\r\n".into(), &[]);
    };
    let etag = format!("{:x}", Sha256::digest(&file));
    let size = file.len();
    if path.starts_with("/store/") {
        file[size - 1] ^= u8::from(mood == Mood::Corrupt);
        match header("range: bytes=").map(|range| range.trim_end_matches('-').parse::<usize>().unwrap()) {
            Some(from) => {
                send("206 Partial Content", format!("content-length: {}\r\n", size - from), &file[from..])
            }
            None => send("200 OK", format!("content-length: {size}\r\n"), &file[..size / 2]),
        }
    } else if header("authorization: ").as_deref() != Some("bearer secret") {
        send("401 Unauthorized", "content-length: 0\r\n".into(), &[]);
    } else if name.ends_with(".safetensors") {
        let linked = format!("x-repo-commit: abc\r\nx-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\n");
        send(
            "302 Found",
            format!("{linked}location: http://{address}/store/{name}\r\ncontent-length: 0\r\n"),
            &[],
        );
    } else {
        send(
            "200 OK",
            format!("x-repo-commit: abc\r\netag: \"{}\"\r\ncontent-length: {size}\r\n", &etag[..40]),
            &file,
        );
    }
}

fn hub(folder: PathBuf, mood: Mood) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        listener
            .incoming()
            .enumerate()
            .for_each(|(count, socket)| respond(socket.unwrap(), &folder, mood, count))
    });
    url
}

#[tokio::test]
async fn a_download_resumes_is_verified_and_is_not_needed_again() {
    let source = TempDir::new().unwrap();
    let home = TempDir::new().unwrap();
    checkpoint::write(source.path(), Shape { shards: 2, ..BASE });
    let with = |endpoint: &str, variables: &[(&str, &str)]| {
        let mut command =
            command(&["model.name=someone/tuned", &format!("model.cache_dir={}", home.path().display())]);
        command
            .env_clear()
            .env("HF_HOME", home.path())
            .env("HF_ENDPOINT", endpoint)
            .envs(variables.iter().copied());
        command
    };
    let pull =
        |endpoint: &str, variables: &[(&str, &str)]| run(with(endpoint, variables).args(["model", "pull"]));
    let good = hub(source.path().into(), Mood::Usual);
    let bad = hub(source.path().into(), Mood::Corrupt);
    let token = [("HF_TOKEN", "secret")];
    assert!(pull(&good, &[("HF_HUB_OFFLINE", "1")]).2.contains("HF_HUB_OFFLINE"));
    assert!(pull(&good, &[]).2.contains("HF_TOKEN"));
    assert!(pull(&bad, &token).2.contains("arrived damaged"));

    let (worked, _, log) = pull(&good, &token);
    assert!(worked && log.contains("downloading") && !log.contains("secret"), "{log}");
    let cached = home.path().join("hub/models--someone--tuned");
    assert_eq!(std::fs::read_to_string(cached.join("refs/main")).unwrap(), "abc");
    assert!(
        std::fs::read(cached.join("snapshots/abc/model-1.safetensors")).unwrap()
            == std::fs::read(source.path().join("model-1.safetensors")).unwrap()
    );

    let nats = Nats::plain().await;
    let _worker = Worker::spawn(
        &nats.url(),
        with(&format!("http://127.0.0.1:{}", free_port()), &[]).arg(format!("--set={HEARS_HUM}")),
    )
    .await
    .ready()
    .await;
    assert_eq!(
        ask(&nats.client().await, json!({"audio": hum(9000), "return_timestamps": false})).await["text"],
        checkpoint::WORD
    );
}

#[test]
fn a_repository_of_another_runtime_is_refused_with_the_remedy() {
    for (name, bytes, remedy) in checkpoint::FOREIGN {
        let source = TempDir::new().unwrap();
        let home = TempDir::new().unwrap();
        std::fs::write(source.path().join("config.json"), "{}").unwrap();
        std::fs::write(source.path().join(name), bytes).unwrap();
        let mut command = command(&["model.name=someone/other"]);
        command.env_clear().env("HF_HOME", home.path()).env("HF_TOKEN", "secret");
        let (worked, _, errors) =
            run(command.env("HF_ENDPOINT", hub(source.path().into(), Mood::Usual)).args(["model", "pull"]));
        assert!(!worked && errors.contains(remedy) && !errors.contains("downloading"), "{errors}");
    }
}

#[test]
fn pulling_fetches_the_voice_model_too() {
    let source = TempDir::new().unwrap();
    let home = TempDir::new().unwrap();
    let name = "ggml-silero-v6.2.0.bin";
    checkpoint::write(source.path(), BASE);
    std::fs::copy(&*VOICE_MODEL, source.path().join(name)).unwrap();
    let mut command =
        command(&[&format!("model.name={}", source.path().display()), "audio.voice_model=someone/detector"]);
    command
        .env_clear()
        .env("HF_HOME", home.path())
        .env("XDG_CACHE_HOME", home.path())
        .env("HF_TOKEN", "secret");
    let (worked, _, log) =
        run(command.env("HF_ENDPOINT", hub(source.path().into(), Mood::Usual)).args(["model", "pull"]));
    assert!(worked && !log.contains("warning"), "{log}");
    assert!(home.path().join("hub/models--someone--detector/snapshots/abc").join(name).is_file());
}

#[tokio::test]
async fn a_worker_says_that_it_lacks_the_voice_model_and_gets_it_later() {
    let source = TempDir::new().unwrap();
    let home = TempDir::new().unwrap();
    let nats = Nats::plain().await;
    let tiny = run(command(&[]).args(["model", "pull"])).1;
    let mut serve = command(&[&format!("model.name={}", tiny.trim()), "audio.voice_model=someone/detector"]);
    serve.env("HF_HOME", home.path()).env("HF_TOKEN", "secret");
    serve.env("HF_ENDPOINT", hub(source.path().into(), Mood::Usual));
    let mut worker = Worker::spawn(&nats.url(), &mut serve).await.ready().await;
    let client = nats.client().await;
    let state = async |worker: &Worker| {
        let status = run(command(&[]).args(["status", "--nats-url", &nats.url()])).1;
        let fields = json!({"language": "en", "partials": false});
        let mut stream = stream::Stream::open(&client, fields).await.unwrap();
        stream.send(&media::tune(4), 3200).await;
        stream.end().await;
        let passes_over_music = stream.all("speech_started").is_empty();
        (status.contains("audio.voice_model"), worker.metric("voice_model_missing").await, passes_over_music)
    };
    assert_eq!(state(&worker).await, (true, 1.0, false));
    std::fs::copy(&*VOICE_MODEL, source.path().join("copy")).unwrap();
    std::fs::rename(source.path().join("copy"), source.path().join("ggml-silero-v6.2.0.bin")).unwrap();
    worker.logs("and is in use").await;
    assert_eq!(state(&worker).await, (false, 0.0, true));
}

/// `whisperq model pull`, with the cache in `~/cache`.
fn pull_into(home: &TempDir, endpoint: &str) -> std::process::Command {
    let mut command = command(&["model.name=someone/tuned"]);
    command.env_clear().current_dir(home).env("HOME", home.path()).env("HF_HOME", "~/cache");
    command.env("HF_TOKEN", "secret").env("HF_ENDPOINT", endpoint).args(["model", "pull"]);
    command
}

#[test]
fn a_hub_that_is_overloaded_or_has_moved_is_followed_and_a_gated_model_is_named() {
    let source = TempDir::new().unwrap();
    checkpoint::write(source.path(), BASE);
    for (mood, path) in [(Mood::Usual, ""), (Mood::Overloaded, ""), (Mood::Moved, "/mirror")] {
        let home = TempDir::new().unwrap();
        let (worked, _, log) = run(&mut pull_into(&home, &(hub(source.path().into(), mood) + path)));
        assert!(worked && home.path().join("cache/hub/models--someone--tuned/refs/main").exists(), "{log}");
    }
    let errors = run(&mut pull_into(&TempDir::new().unwrap(), &hub(source.path().into(), Mood::Gated))).2;
    assert!(
        errors.contains("gated") && errors.contains("/someone/tuned") && errors.contains("HF_TOKEN"),
        "{errors}"
    );
}

#[tokio::test]
async fn a_download_waits_for_pythons_lock_and_mends_what_was_left() {
    let source = TempDir::new().unwrap();
    let home = TempDir::new().unwrap();
    checkpoint::write(source.path(), BASE);
    let weights = std::fs::read(source.path().join("model.safetensors")).unwrap();
    let endpoint = hub(source.path().into(), Mood::Usual);
    let etag = format!("{:x}", Sha256::digest(&weights));
    let cache = home.path().join("cache/hub");
    let locks = cache.join(".locks/models--someone--tuned");
    let blobs = cache.join("models--someone--tuned/blobs");
    [&locks, &blobs].iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
    std::fs::write(blobs.join(format!("{etag}.incomplete")), b"not the beginning").unwrap();
    let path = locks.join(format!("{etag}.lock"));
    let take = || std::fs::File::create(&path).inspect(|lock| lock.lock().unwrap()).unwrap();

    let first = take();
    let mut pull = Process::spawn(&mut pull_into(&home, &endpoint));
    pull.logs("waiting for another process").await;
    // The holder deletes the file as it lets go, and a third process takes a new one.
    std::fs::remove_file(&path).unwrap();
    let second = take();
    drop(first);
    until("a second wait", async || pull.log().matches("waiting for another").count() == 2).await;
    assert!(!blobs.join(&etag).exists());
    drop(second);
    assert!(pull.ended().await.success() && std::fs::read(blobs.join(&etag)).unwrap() == weights);

    std::fs::remove_dir_all(home.path().join(".cache")).unwrap();
    std::fs::write(blobs.join(&etag), [&weights[..weights.len() - 2], &[1, 2]].concat()).unwrap();
    assert!(run(&mut pull_into(&home, &endpoint)).2.contains("is damaged; delete it"));
}

#[test]
fn a_model_that_cannot_be_used_is_named_as_such_before_its_weights_are_fetched() {
    let ctc = [
        ("config.json", r#"{"model_type": "parakeet_ctc"}"#),
        ("tokenizer.json", "{}"),
        ("model.safetensors", "weights"),
    ];
    for (files, cause) in
        [(&[("tuned.nemo", "weights")][..], "NeMo archive"), (&ctc, "parakeet_ctc"), (&[], "no such model")]
    {
        let source = TempDir::new().unwrap();
        let home = TempDir::new().unwrap();
        files.iter().for_each(|(name, content)| std::fs::write(source.path().join(name), content).unwrap());
        let mut pull = command(&["model.name=someone/tuned"]);
        pull.env_clear().env("HF_HOME", home.path()).env("HF_TOKEN", "secret");
        pull.env("HF_ENDPOINT", hub(source.path().into(), Mood::Usual));
        let (worked, _, errors) = run(pull.args(["model", "pull"]));
        assert!(!worked && errors.contains(cause), "{errors}");
        assert!(!home.path().join("hub/models--someone--tuned/snapshots/abc/model.safetensors").exists());
    }
}
