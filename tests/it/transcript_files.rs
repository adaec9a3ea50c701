//! What `whisperq transcribe` may replace, what it may skip, and odd things in folders.

use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::process::Command;

use tempfile::TempDir;

use crate::common::*;
use crate::folders::{put, text, tone, whisperq};

#[tokio::test]
async fn a_file_that_differs_is_kept_and_an_input_is_never_replaced() {
    let (nats, _worker, _) = pool(1, &[]).await;
    let folder = TempDir::new().unwrap();
    let transcribe =
        |arguments: &str| run(&mut whisperq(&folder, &nats.url(), &format!("transcribe {arguments}")));
    put(&folder, "a.wav", tone(2000));
    put(&folder, "b.wav", tone(2001));
    put(&folder, "a.json", r#"{"own": "notes"}"#);
    let (worked, _, errors) = transcribe("a.wav b.wav -o . -f json,text");
    assert!(!worked && errors.contains("a.json differs") && errors.contains("1 of 2"), "{errors}");
    assert!(text(&folder, "a.json").contains("notes") && text(&folder, "b.json").contains("2001"));
    assert_eq!(text(&folder, "a.txt"), "2000\n");

    put(&folder, "c.txt", tone(2002));
    std::fs::create_dir(folder.path().join("out")).unwrap();
    symlink("../a.wav", folder.path().join("out/b.txt")).unwrap();
    for (arguments, input, samples) in [("c.txt -o .", "c.txt", 2002), ("a.wav b.wav -o out", "a.wav", 2000)]
    {
        for flag in ["--overwrite", "--skip-existing"] {
            let (worked, _, errors) = transcribe(&format!("{arguments} {flag}"));
            assert!(!worked && errors.contains("is an input"), "{errors}");
            assert!(std::fs::read(folder.path().join(input)).unwrap() == tone(samples));
        }
    }
}

#[tokio::test]
async fn skip_existing_knows_a_recording_by_its_content() {
    let (nats, worker, _) = pool(1, &[]).await;
    let folder = TempDir::new().unwrap();
    let transcribe = |inputs: &str| {
        let arguments = format!("transcribe {inputs} -o out --skip-existing");
        assert!(run(&mut whisperq(&folder, &nats.url(), &arguments)).0);
    };
    put(&folder, "may/a.wav", tone(2000));
    transcribe("may");
    std::fs::rename(folder.path().join("may"), folder.path().join("done")).unwrap();
    put(&folder, "june/a.wav", tone(2001));
    transcribe("june");
    // It is as long as the one that it replaces.
    put(&folder, "june/a.wav", wav(&[9; 4002]));
    ["june", "done", "june"].into_iter().for_each(transcribe);
    let texts = ["a", "a-2", "a-3"].map(|name| text(&folder, &format!("out/{name}.txt")));
    assert_eq!((texts.concat().as_str(), worker.metric("requests").await), ("2000\n2001\n2001\n", 3.0));
}

#[tokio::test]
async fn a_folder_is_finished_whatever_else_is_in_it_and_names_cannot_steer_the_terminal() {
    let (nats, _worker, _) = pool(1, &[]).await;
    let folder = TempDir::new().unwrap();
    put(&folder, "in/closed/a.wav", tone(2000));
    put(&folder, "in/z\u{1b}[2J.wav", tone(2001));
    put(&folder, "in/z\u{1b}[3J.wav", "no audio");
    symlink(".", folder.path().join("in/linked")).unwrap();
    assert!(Command::new("mkfifo").arg(folder.path().join("in/pipe.wav")).status().unwrap().success());
    let permit =
        |path: &str, mode| std::fs::set_permissions(folder.path().join(path), Permissions::from_mode(mode));
    permit("", 0o755).and(permit("in/closed", 0)).unwrap();
    // Root reads any folder, and another user may not reach the binary where it lies.
    assert!(
        Command::new("cp").arg(env!("CARGO_BIN_EXE_whisperq")).arg(folder.path()).status().unwrap().success()
    );
    let mut command = Command::new(folder.path().join("whisperq"));
    command.args(["transcribe", "in"]);
    command.env_clear().env("WHISPERQ_NATS__URL", nats.url()).current_dir(&folder);
    if folder.path().metadata().unwrap().uid() == 0 {
        command.uid(65534);
    }
    let (worked, output, errors) = run(&mut command);
    permit("in/closed", 0o755).unwrap();
    assert!(!worked && output == "in/z [2J.wav: 2001\n" && !errors.contains('\u{1b}'), "{output}{errors}");
    for news in
        ["closed: cannot read the folder", "linked: passed over a link", "pipe.wav: passed over a pipe"]
    {
        assert!(errors.contains(news), "{errors}");
    }
}

#[tokio::test]
async fn a_list_of_jobs_may_have_any_line_ends() {
    let (nats, _worker, jobs) = pool(1, &[]).await;
    let folder = TempDir::new().unwrap();
    for (id, samples) in [("a", 2000), ("b", 2001), ("c", 2002)] {
        jobs.run(id, hum_request(samples)).await;
    }
    put(&folder, "jobs.tsv", "\u{feff}a\tone.wav\rb\ttwo.wav\r\n\u{feff}c\tthree.wav\r");
    let (worked, output, errors) = run(&mut whisperq(&folder, &nats.url(), "collect jobs.tsv"));
    assert!(worked && output == "one.wav: 2000\ntwo.wav: 2001\nthree.wav: 2002\n", "{output}{errors}");
}

#[tokio::test]
async fn jobs_and_files_know_their_own_transcripts_and_no_others() {
    let (nats, _worker, jobs) = pool(1, &[]).await;
    let folder = TempDir::new().unwrap();
    let whisperq = |arguments: &str| run(&mut whisperq(&folder, &nats.url(), arguments));
    let texts = |out: &str| {
        let read =
            |name: &str| std::fs::read_to_string(folder.path().join(out).join(name)).unwrap_or_default();
        ["a.txt", "a-2.txt", "a-3.txt"].map(read).concat()
    };
    put(&folder, "may/a.wav", tone(2000));
    put(&folder, "june/a.wav", tone(2001));
    put(&folder, "may.tsv", whisperq("transcribe --submit may").1);
    for (out, commands) in [
        ("one", ["collect may.tsv", "transcribe may", "transcribe june"]),
        ("two", ["transcribe may", "collect may.tsv", "transcribe june"]),
    ] {
        assert!(commands.iter().all(|command| whisperq(&format!("{command} -o {out} --skip-existing")).0));
        assert_eq!(texts(out), "2000\n2001\n");
    }
    for month in ["may", "june"] {
        put(&folder, "own.tsv", whisperq(&format!("transcribe --submit --id own {month}")).1);
        assert!((0..2).all(|_| whisperq("collect own.tsv -o three --skip-existing").0));
        jobs.drained().await;
    }
    assert_eq!(texts("three"), "2000\n2001\n");
    put(&folder, "twice.tsv", "own\tmay.wav\nown\tjune.wav\n");
    let (worked, output, errors) = whisperq("collect twice.tsv");
    assert!(!worked && output == "june.wav: 2001\n" && errors.contains("may.wav: a later job"), "{errors}");
}
