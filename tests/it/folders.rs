//! `whisperq transcribe` on folders: its pace, a second run, names, and `--local`.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::common::*;

/// It has none of the tests' usual settings, of which it would warn.
pub fn whisperq(folder: &TempDir, url: &str, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_whisperq"));
    command.env_clear().env("WHISPERQ_NATS__URL", url).current_dir(folder).args(arguments.split(' '));
    command
}

pub fn put(folder: &TempDir, name: &str, content: impl AsRef<[u8]>) {
    let path = folder.path().join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

pub fn text(folder: &TempDir, name: &str) -> String {
    std::fs::read_to_string(folder.path().join(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
}

fn count(folder: impl AsRef<Path>) -> usize {
    folder.as_ref().read_dir().map_or(0, Iterator::count)
}

/// The fake engine hears it as its number of samples.
pub fn tone(samples: usize) -> Vec<u8> {
    let sample = |at: usize| (((at as f64 * 0.1).sin() * 8e3) as i16).to_le_bytes();
    wav(&(0..samples).flat_map(sample).collect::<Vec<_>>())
}

#[tokio::test]
async fn a_folder_finishes_on_a_worker_that_is_slower_than_its_own_time_out() {
    // A window takes longer than the time-out and its audio together.
    let (nats, worker, _) = pool(300, &["limits.request_timeout_s=0.05"]).await;
    let folder = TempDir::new().unwrap();
    (0..12).for_each(|index| put(&folder, &format!("in/{index}.wav"), tone(2000 + index)));
    let own = "--set limits.request_timeout_s=0.001 --set audio.ffmpeg_timeout_s=0.001";
    let (worked, _, errors) =
        run(&mut whisperq(&folder, &nats.url(), &format!("transcribe in -o out {own}")));
    assert!(worked && errors.contains("limits.request_timeout_s has no effect"), "{errors}");
    assert!(
        (0..12).all(|index| text(&folder, &format!("out/{index}.txt")).contains(&(2000 + index).to_string()))
    );
    assert_eq!(worker.metric("requests_total{outcome=\"timeout\"}").await, 0.0);

    let (worked, _, errors) = run(&mut whisperq(&folder, &nats.url(), "transcribe in/0.wav --timeout 0.05"));
    assert!(!worked && errors.contains("timeout: the deadline of 50 ms"), "{errors}");
}

#[tokio::test]
async fn an_interrupted_run_goes_on_and_keeps_what_was_edited() {
    let (nats, worker, _) = pool(100, &[]).await;
    let (folder, out) = (TempDir::new().unwrap(), |folder: &TempDir| count(folder.path().join("out")));
    (10..50).for_each(|index| put(&folder, &format!("in/{index}.wav"), tone(2000 + index)));
    let transcribe = |flags: &str| whisperq(&folder, &nats.url(), &format!("transcribe in -o out {flags}"));
    let mut first = Process::spawn(&mut transcribe("--skip-existing"));
    until("some transcripts", async || out(&folder) >= 5).await;
    worker.signal("STOP");
    first.signal("INT");
    assert_eq!(first.ended().await.code(), Some(130));
    worker.signal("CONT");
    worker.holds(0).await;
    let (written, before) = (out(&folder), worker.metric("requests_total{outcome=\"ok\"}").await);
    put(&folder, "out/10.txt", "corrected\n");
    let missing = 40 - out(&folder);
    assert!(written < 40 && run(&mut transcribe("--skip-existing")).0);
    assert_eq!(worker.metric("requests_total{outcome=\"ok\"}").await - before, missing as f64);
    assert_eq!((out(&folder), text(&folder, "out/10.txt").as_str()), (40, "corrected\n"));

    // A format that is missing is added beside the edited one.
    assert!(run(&mut transcribe("--skip-existing -f text,json")).0);
    assert_eq!((out(&folder), text(&folder, "out/10.txt").as_str()), (80, "corrected\n"));
    let (worked, _, errors) = run(&mut transcribe("-f text,json"));
    assert!(
        !worked && errors.contains("10.txt differs") && errors.contains("1 of 40 files failed"),
        "{errors}"
    );
    assert_eq!(text(&folder, "out/10.txt"), "corrected\n");
    assert_eq!(run(&mut transcribe("--overwrite")), (true, String::new(), String::new()));
    assert!(text(&folder, "out/10.txt").contains("2010"));
}

#[tokio::test]
async fn a_file_whose_worker_dies_goes_to_the_next() {
    let (nats, mut worker, _) = pool(1, &[NEVER_RUNS, "limits.request_timeout_s=1"]).await;
    let folder = TempDir::new().unwrap();
    put(&folder, "a.wav", tone(2000));
    let mut news = nats.client().await.subscribe("_INBOX.>").await.unwrap();
    let mut caller = Process::spawn(&mut whisperq(&folder, &nats.url(), "transcribe a.wav -o out"));
    let mut seen = async |field: &str| {
        while unpack(&futures_util::StreamExt::next(&mut news).await.unwrap().payload)[field].is_null() {}
    };
    seen("timeout_ms").await;
    seen("done_s").await;
    worker.kill();
    let _next = Worker::fake(&nats, 1, &[]).await;
    assert!(
        caller.ended().await.success() && text(&folder, "out/a.txt").contains("2000"),
        "{}",
        caller.log()
    );
}

#[tokio::test]
async fn files_of_one_name_in_different_folders_do_not_collide() {
    let (nats, _worker, _) = pool(1, &[]).await;
    let folder = TempDir::new().unwrap();
    put(&folder, "calls/mon/a.wav", tone(2001));
    put(&folder, "calls/tue/a.wav", tone(2002));
    let succeeds = |arguments: &str| {
        let list = std::fs::File::open(folder.path().join("jobs.tsv"));
        let mut command = whisperq(&folder, &nats.url(), arguments);
        let (worked, output, errors) =
            run(if let Ok(list) = list { command.stdin(list) } else { &mut command });
        assert!(worked, "{errors}");
        output
    };
    let hold = |names: [&str; 2]| {
        text(&folder, names[0]).contains("2001") && text(&folder, names[1]).contains("2002")
    };
    succeeds("transcribe calls/mon calls/mon/../tue/a.wav calls/mon/a.wav -o direct");
    assert!(hold(["direct/mon/a.txt", "direct/tue/a.txt"]) && count(folder.path().join("direct/mon")) == 1);

    put(&folder, "jobs.tsv", succeeds("transcribe --submit calls/mon calls/tue -f srt"));
    succeeds("collect -o together -f text,srt,vtt");
    assert!(hold(["together/mon/a.srt", "together/tue/a.vtt"]));
    put(
        &folder,
        "jobs.tsv",
        succeeds("transcribe --submit calls/mon") + &succeeds("transcribe --submit calls/tue"),
    );
    succeeds("collect -o apart");
    assert!(hold(["apart/a.txt", "apart/a-2.txt"]));

    // A later run keeps an earlier one's transcripts, whatever it adds to them and in whatever order.
    put(&folder, "jobs.tsv", text(&folder, "jobs.tsv").lines().rev().collect::<Vec<_>>().join("\n"));
    std::fs::remove_file(folder.path().join("apart/a-2.txt")).unwrap();
    succeeds("collect -o apart --skip-existing");
    assert!(hold(["apart/a.txt", "apart/a-2.txt"]));
    for day in ["mon", "tue", "tue", "mon"] {
        succeeds(&format!("transcribe calls/{day} -o daily --skip-existing"));
    }
    put(&folder, "calls/mon/a.mp3", tone(2003));
    std::fs::rename(folder.path().join("calls/tue"), folder.path().join("calls/moved")).unwrap();
    for day in ["mon", "moved"] {
        succeeds(&format!("transcribe calls/{day} -o daily --skip-existing"));
    }
    assert!(hold(["daily/a.txt", "daily/a-2.txt"]) && text(&folder, "daily/a.mp3.txt").contains("2003"));
    assert_eq!(count(folder.path().join("daily")), 3);
}

#[tokio::test]
async fn an_interrupted_submit_lists_every_job_that_it_queued() {
    let (nats, _worker, jobs) = pool(1, &[NEVER_RUNS]).await;
    let folder = TempDir::new().unwrap();
    put(&folder, "a.wav", tone(2000));
    // The first input never comes.
    assert!(Command::new("mkfifo").arg(folder.path().join("slow")).status().unwrap().success());
    let list = std::fs::File::create(folder.path().join("jobs.tsv")).unwrap();
    let mut submit =
        Process::spawn(whisperq(&folder, &nats.url(), "transcribe --submit slow a.wav").stdout(list));
    until("the job", async || jobs.queued().await == Some(1)).await;
    let id =
        jobs.jetstream.get_stream("whisperq-jobs").await.unwrap().get_raw_message(1).await.unwrap().subject;
    let id = id.rsplit('.').next().unwrap();
    jobs.reaches(id, "running").await;
    submit.signal("INT");
    submit.ended().await;
    assert_eq!(text(&folder, "jobs.tsv"), format!("{id}\ta.wav\n"));
}

#[test]
fn local_needs_no_server_and_writes_every_format() {
    let folder = TempDir::new().unwrap();
    put(&folder, "in/a.wav", fixture("weather.wav"));
    put(&folder, "in/b.opus", fixture("train.opus"));
    put(&folder, "in/c.mp3", "no audio");
    let url = format!("127.0.0.1:{}", free_port());
    assert!(run(&mut whisperq(&folder, &url, "transcribe in")).2.contains("--local"));

    // A small queue makes files wait for room.
    let local = |arguments: &str| {
        let mut command = command(&[&format!("nats.url={url}"), "queue.max_bytes=1MB"]);
        command.current_dir(&folder).args(["transcribe", "--local"]).args(arguments.split(' '));
        command
    };
    let (worked, _, errors) = run(&mut local("in -o out -f text,json,srt,vtt --words --max-columns 20"));
    assert!(!worked && errors.contains("c.mp3: bad_audio") && errors.contains("1 of 3"), "{errors}");
    assert!(errors.contains("nats.url has no effect with --local"), "{errors}");
    let reply: Value = serde_json::from_str(&text(&folder, "out/a.json")).unwrap();
    assert!(words(&text(&folder, "out/a.txt").into()) == WEATHER && list(&reply["words"]).len() == 9);
    assert!(
        text(&folder, "out/b.vtt").starts_with("WEBVTT") && text(&folder, "out/b.vtt").contains("platform")
    );
    let piped = std::fs::File::open(folder.path().join("in/a.wav")).unwrap();
    assert_eq!(run(local("- -f srt --max-columns 20").stdin(piped)).1, text(&folder, "out/a.srt"));
}

#[test]
fn what_can_have_no_effect_is_warned_of() {
    let folder = TempDir::new().unwrap();
    put(&folder, "a.wav", tone(2000));
    put(&folder, "own.toml", "[model]\nname = \"openai/whisper-base\"\n[gateway]\nkey = \"shared\"\n");
    let url = format!("127.0.0.1:{}", free_port());
    for (arguments, named) in [
        ("transcribe a.wav --words", Some("--words")),
        ("transcribe a.wav --max-lines 1", Some("--max-lines")),
        ("transcribe a.wav --skip-existing", Some("--skip-existing")),
        ("transcribe a.wav -l en --languages de,fr", Some("--languages")),
        ("transcribe a.wav --set batch.max_size=2", Some("batch.max_size")),
        ("transcribe a.wav --config own.toml", Some("setting model.name has")),
        ("status --model openai/whisper-base", Some("model.name")),
        ("status --config own.toml", None),
        ("transcribe a.wav --model whisper-base --words -f json --set nats.prefix=other", None),
    ] {
        let errors = run(&mut whisperq(&folder, &url, arguments)).2;
        let warning = errors.lines().find(|line| line.contains("no effect"));
        assert_eq!(
            warning.map(|line| named.is_some_and(|named| line.contains(named))),
            named.map(|_| true),
            "{arguments}: {errors}"
        );
    }
}
