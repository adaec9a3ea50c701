//! Checkpoint folders and whisper.cpp files.

use std::path::Path;

use half::f16;
use safetensors::Dtype;
use tempfile::TempDir;

use crate::common::checkpoint::{self, BASE, Shape, WORD};
use crate::common::*;

fn settings(model: &Path, cache: &TempDir) -> [String; 2] {
    [format!("model.name={}", model.display()), format!("model.cache_dir={}", cache.path().display())]
}

fn pull(model: &Path, cache: &TempDir) -> (bool, String, String) {
    run(command(&settings(model, cache).each_ref().map(String::as_str)).args(["model", "pull"]))
}

fn converted_tiny() -> Vec<u8> {
    std::fs::read(run(command(&[]).args(["model", "pull"])).1.trim()).unwrap()
}

#[test]
fn pull_takes_the_model_that_it_names_over_that_of_the_settings() {
    let other = "model.name=no/such/folder";
    let (succeeded, path, errors) = run(command(&[other]).args(["model", "pull", "openai/whisper-tiny"]));
    assert!(succeeded && path.contains("whisper-tiny"), "{errors}");
}

#[tokio::test]
async fn the_shapes_of_the_released_models_load_on_both_engines() {
    let large_v3 = Shape { languages: 100, mels: 128, layers: [2, 2], dtype: Dtype::BF16, shards: 3, ..BASE };
    let english_distil = Shape { multilingual: false, layers: [2, 1], dtype: Dtype::F32, ..BASE };
    let narrow_turbo = Shape { width: 64, layers: [3, 1], ..large_v3 };
    for (shape, language) in [(large_v3, "yue"), (english_distil, "en"), (narrow_turbo, "yue")] {
        let folder = TempDir::new().unwrap();
        let cache = TempDir::new().unwrap();
        checkpoint::write(folder.path(), shape);
        let [name, cache_dir] = settings(folder.path(), &cache);
        for engine in ["engine.kernels=auto", "engine.kernels=ggml", "engine.kind=whispercpp"] {
            let nats = Nats::plain().await;
            let _worker = Worker::real(&nats, &[&name, &cache_dir, engine, HEARS_HUM]).await;
            let client = nats.client().await;
            let reply = ask(&client, json!({"audio": hum(16_000), "return_timestamps": false})).await;
            assert_eq!([&reply["text"], &reply["language"]], [WORD, language], "{engine}: {reply}");
            let reply =
                ask(&client, json!({"audio": hum(16_000), "return_timestamps": false, "language": "de"}))
                    .await;
            assert_eq!(reply["error"].is_null(), shape.multilingual, "{reply}");
        }
    }
}

#[tokio::test]
async fn only_a_turbo_model_warns_that_it_cannot_translate() {
    for (layers, warns) in [([32, 4], true), ([4, 4], false)] {
        let folder = TempDir::new().unwrap();
        let cache = TempDir::new().unwrap();
        checkpoint::write(folder.path(), Shape { languages: 100, mels: 128, layers, ..BASE });
        let [name, cache_dir] = settings(folder.path(), &cache);
        let nats = Nats::plain().await;
        let _worker = Worker::real(&nats, &[&name, &cache_dir, HEARS_HUM]).await;
        let client = nats.client().await;
        for task in ["translate", "transcribe"] {
            let reply =
                ask(&client, json!({"audio": hum(16_000), "return_timestamps": false, "task": task})).await;
            assert_eq!(reply["text"], WORD, "{reply}");
            let warned = reply["warnings"].to_string().contains("not trained to translate");
            assert_eq!(warned, warns && task == "translate", "{reply}");
        }
    }
}

#[test]
fn a_generated_shape_is_timed_at_a_fixed_number_of_steps() {
    let flags = ["time-engine", "--shape=turbo", "--layers=1", "--windows=2", "--seconds=1", "--steps=6"];
    let (worked, report, errors) =
        run(command(&["engine.fold_padding=true", "engine.device=cpu"]).args(flags));
    assert!(worked, "{errors}");
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["step_operations"], 22 + 17);
    assert!((100 * 128 * 4..100_000).contains(&report["uploaded_bytes"].as_u64().unwrap()), "{report}");
}

#[test]
fn parakeet_on_a_gpu_sends_up_its_spectrum_and_gets_back_its_choices() {
    let flags = ["time-engine", "--shape=parakeet", "--layers=1", "--windows=2", "--seconds=4"];
    let (worked, report, errors) = run(command(&["engine.device=cpu"]).args(flags));
    assert!(worked, "{errors}");
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    // A window has 50 frames, and so 25 steps.
    assert_eq!(report["downloaded_bytes"], 4 + 25 * 12);
    assert!((400 * 128 * 4..220_000).contains(&report["uploaded_bytes"].as_u64().unwrap()), "{report}");
}

#[test]
fn weights_of_other_runtimes_are_refused_with_the_remedy() {
    for (name, bytes, remedy) in checkpoint::FOREIGN {
        let folder = TempDir::new().unwrap();
        let cache = TempDir::new().unwrap();
        std::fs::write(folder.path().join("config.json"), "{}").unwrap();
        std::fs::write(folder.path().join(name), bytes).unwrap();
        for model in [folder.path(), &folder.path().join(name)] {
            let (worked, _, errors) = pull(model, &cache);
            assert!(!worked && errors.contains(remedy), "{errors}");
        }
    }
}

#[test]
fn replicas_that_start_together_convert_once_and_a_change_converts_again() {
    let folder = TempDir::new().unwrap();
    let cache = TempDir::new().unwrap();
    checkpoint::write(folder.path(), BASE);
    let pulls = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| pull(folder.path(), &cache))).map(|pull| pull.join().unwrap())
    });
    assert!(pulls.iter().all(|(worked, path, _)| *worked && *path == pulls[0].1), "{pulls:?}");
    assert_eq!(pulls.iter().filter(|(.., log)| log.contains("converting")).count(), 1);

    let path = pulls[0].1.trim();
    let whole = std::fs::read(path).unwrap();
    std::fs::write(path, &whole[..1000]).unwrap();
    assert!(pull(folder.path(), &cache).0 && std::fs::read(path).unwrap() == whole);
    checkpoint::write(folder.path(), Shape { dtype: Dtype::BF16, ..BASE });
    assert_ne!(pull(folder.path(), &cache).1.trim(), path);
}

#[test]
fn damage_inside_a_converted_model_is_noticed_although_its_size_and_date_are_unchanged() {
    use std::os::unix::fs::FileExt;
    let folder = TempDir::new().unwrap();
    let cache = TempDir::new().unwrap();
    checkpoint::write(folder.path(), BASE);
    let path = std::path::PathBuf::from(pull(folder.path(), &cache).1.trim());
    let whole = std::fs::read(&path).unwrap();
    // A file whose checksum is lost counts as damaged too.
    for has_checksum in [true, false] {
        let file = std::fs::File::options().write(true).open(&path).unwrap();
        let modified = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(&[7; 4096], whole.len() as u64 / 2).unwrap();
        file.set_modified(modified).unwrap();
        if !has_checksum {
            let _ = std::fs::remove_file(path.with_extension("crc32"));
        }
        let (worked, _, log) = pull(folder.path(), &cache);
        assert!(worked && std::fs::read(&path).unwrap() == whole && log.contains("damaged"), "{log}");
    }
    assert!(!pull(folder.path(), &cache).2.contains("converting"));
}

#[test]
fn a_broken_checkpoint_is_refused_by_name() {
    let edit = |change: fn(Vec<u8>) -> Option<Vec<u8>>, file: &str, cause: &str| {
        let folder = TempDir::new().unwrap();
        let cache = TempDir::new().unwrap();
        checkpoint::write(folder.path(), Shape { shards: 2, width: 32, ..BASE });
        let path = folder.path().join(file);
        match change(std::fs::read(&path).unwrap()) {
            Some(bytes) => std::fs::write(&path, bytes).unwrap(),
            None => std::fs::remove_file(&path).unwrap(),
        }
        let (worked, _, errors) = pull(folder.path(), &cache);
        assert!(
            !worked && errors.contains(cause) && errors.contains(folder.path().to_str().unwrap()),
            "{errors}"
        );
        let left = std::fs::read_dir(cache.path().join("models")).into_iter().flatten();
        assert!(left.map(|entry| entry.unwrap().path()).all(|path| path.extension().unwrap() == "lock"));
    };
    edit(
        |bytes| Some(bytes[..bytes.len() - 9].to_vec()),
        "model-1.safetensors",
        "model-1.safetensors is cut off",
    );
    edit(|bytes| Some([&bytes[..bytes.len() - 2], &[0xff; 2]].concat()), "model-1.safetensors", "NaN");
    edit(|_| None, "model-0.safetensors", "model-0.safetensors is missing");
    edit(|_| None, "tokenizer.json", "no tokenizer.json");
    edit(|_| Some(b"{\"model_type\": \"bert\"}".to_vec()), "config.json", "not a Whisper model");
    edit(
        |bytes| Some(String::from_utf8(bytes).unwrap().replace(":80", ":128").into()),
        "config.json",
        "conv1",
    );
}

#[test]
fn a_cut_off_or_wrong_file_is_refused_by_name() {
    let whole = converted_tiny();
    let cache = TempDir::new().unwrap();
    let last_tensor =
        whole.windows(27).rposition(|name| name == b"decoder.blocks.3.mlp.2.bias").unwrap() - 16;
    let path = cache.path().join("model.bin");
    for (bytes, cause) in [
        (&whole[..30], "cut off"),
        (&whole[..whole.len() - 1], "cut off"),
        (&whole[..last_tensor], "is missing"),
        (b"<html></html>", "not a whisper.cpp model"),
        (b"GGUF", "GGUF"),
    ] {
        std::fs::write(&path, bytes).unwrap();
        let (worked, _, errors) = pull(&path, &cache);
        assert!(!worked && errors.contains(cause) && errors.contains("model.bin"), "{errors}");
    }
    assert!(pull(Path::new("models/absent.bin"), &cache).2.contains("no file, no folder"));
}

/// Rewrites an f16 file with its matrices in q8_0, as whisper.cpp's own tool does.
fn quantise(file: &[u8]) -> Vec<u8> {
    let number = |at: usize| u32::from_le_bytes(file[at..at + 4].try_into().unwrap()) as usize;
    let mut at = 56 + number(48) * number(52) * 4;
    at = (0..number(at)).fold(at + 4, |at, _| at + 4 + number(at));
    let mut out = [&file[..44], &2007u32.to_le_bytes(), &file[48..at]].concat();
    while at < file.len() {
        let rank = number(at);
        let is_f16 = number(at + 8) == 1;
        let data = at + 12 + 4 * rank + number(at + 4);
        let end = data
            + (0..rank).map(|index| number(at + 12 + 4 * index)).product::<usize>()
                * if is_f16 { 2 } else { 4 };
        if is_f16 && rank == 2 {
            out.extend([&file[at..at + 8], &8u32.to_le_bytes(), &file[at + 12..data]].concat());
            for block in file[data..end].chunks(64) {
                let values: Vec<f32> =
                    block.chunks(2).map(|pair| f16::from_le_bytes([pair[0], pair[1]]).to_f32()).collect();
                let step = values.iter().fold(1e-9f32, |peak, value| peak.max(value.abs())) / 127.0;
                out.extend(
                    f16::from_f32(step)
                        .to_le_bytes()
                        .into_iter()
                        .chain(values.iter().map(|value| (value / step).round() as i8 as u8)),
                );
            }
        } else {
            out.extend(&file[at..end]);
        }
        at = end;
    }
    out
}

#[tokio::test]
async fn a_quantised_file_is_heard_on_both_engines() {
    let cache = TempDir::new().unwrap();
    let path = cache.path().join("ggml-tiny-q8_0.bin");
    std::fs::write(&path, quantise(&converted_tiny())).unwrap();
    let [name, cache_dir] = settings(&path, &cache);
    for engine in ["engine.kernels=auto", "engine.kernels=ggml", "engine.kind=whispercpp"] {
        let nats = Nats::plain().await;
        let _worker = Worker::real(&nats, &[&name, &cache_dir, engine]).await;
        let client = nats.client().await;
        assert_eq!(
            words(
                &ask(&client, json!({"audio": bin(&fixture("weather.wav")), "language": "en"})).await["text"]
            ),
            WEATHER
        );
    }
}
