//! Downloads, against a stand-in for the hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::common::checkpoint::{self, BASE, Shape};
use crate::common::*;

/// Wants a token, redirects weights to a store, and hangs up half-way through each of them.
fn respond(mut socket: TcpStream, folder: &Path, corrupt: bool) {
    let lines: Vec<String> =
        BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header =
        |name: &str| lines.iter().find_map(|line| line.to_lowercase().strip_prefix(name).map(str::to_owned));
    let (is_head, path) = (lines[0].starts_with("HEAD"), lines[0].split(' ').nth(1).unwrap());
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
    let Ok(mut file) = std::fs::read(folder.join(name)) else {
        return send("404 Not Found", "content-length: 0\r\n".into(), &[]);
    };
    let (etag, size) = (format!("{:x}", Sha256::digest(&file)), file.len());
    if path.starts_with("/store/") {
        file[size - 1] ^= u8::from(corrupt);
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

fn hub(folder: PathBuf, corrupt: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        listener.incoming().for_each(|socket| respond(socket.unwrap(), &folder, corrupt))
    });
    url
}

#[tokio::test]
async fn a_download_resumes_is_verified_and_is_not_needed_again() {
    let (source, home) = (TempDir::new().unwrap(), TempDir::new().unwrap());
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
    let (good, bad, token) =
        (hub(source.path().into(), false), hub(source.path().into(), true), [("HF_TOKEN", "secret")]);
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
        let (source, home) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        std::fs::write(source.path().join("config.json"), "{}").unwrap();
        std::fs::write(source.path().join(name), bytes).unwrap();
        let mut command = command(&["model.name=someone/other"]);
        command.env_clear().env("HF_HOME", home.path()).env("HF_TOKEN", "secret");
        let (worked, _, errors) =
            run(command.env("HF_ENDPOINT", hub(source.path().into(), false)).args(["model", "pull"]));
        assert!(!worked && errors.contains(remedy) && !errors.contains("downloading"), "{errors}");
    }
}

#[test]
fn pulling_fetches_the_voice_model_too() {
    let (source, home, name) = (TempDir::new().unwrap(), TempDir::new().unwrap(), "ggml-silero-v6.2.0.bin");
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
        run(command.env("HF_ENDPOINT", hub(source.path().into(), false)).args(["model", "pull"]));
    assert!(worked && !log.contains("warning"), "{log}");
    assert!(home.path().join("hub/models--someone--detector/snapshots/abc").join(name).is_file());
}
