//! The files that recorders, browsers and telephones really make.

use crate::common::media::ffmpeg;
use crate::common::*;

const PICTURE: &str = "-f lavfi -i testsrc=s=64x64:r=2";

fn weather(arguments: &str) -> Vec<u8> {
    ffmpeg(&format!("-i weather.wav {arguments}"))
}

fn find(file: &[u8], mark: &[u8]) -> usize {
    file.windows(mark.len()).position(|bytes| bytes == mark).unwrap()
}

/// As a browser writes it: no duration, and no size on its one cluster.
fn browser_webm() -> Vec<u8> {
    let mut file = weather("-c:a libopus -live 1 -cluster_time_limit 60000 -cluster_size_limit 1M -f webm -");
    let size = find(&file, b"\x1f\x43\xb6\x75") + 4;
    let width = file[size].leading_zeros() as usize + 1;
    file.splice(size..size + width, [0xff]);
    file
}

/// With the number of times that the sentence is said.
fn in_process() -> Vec<(String, Vec<u8>, usize)> {
    let simple = [
        "-ar 44100 -ac 2 -f wav",
        "-ar 48000 -c:a pcm_s24le -f wav",
        "-c:a pcm_s32le -f wav",
        "-c:a pcm_u8 -f wav",
        "-c:a pcm_f32le -f wav",
        "-c:a pcm_f64le -f wav",
        "-rf64 always -f wav",
        "-rf64 always -f wav -",
        "-f wav -",
        "-ar 8000 -c:a pcm_mulaw -f wav",
        "-ar 8000 -c:a pcm_alaw -f wav",
        "-af pan=stereo|c0=c0|c1=-1*c0 -f wav",
        "-af pan=stereo|c1=c0 -f wav",
        "-af pan=7.1|FC=c0 -f wav",
        "-af volume=-46dB -f wav",
        "-af adelay=33s -f flac",
        "-ar 96000 -f flac -",
        "-f aiff",
        "-f aiff -",
        "-f caf",
        "-ar 44100 -ac 2 -f mp3 -",
        "-f mp2",
        "-c:a libopus -b:a 12k -frame_duration 60 -f ogg",
        "-c:a libopus -f webm",
        "-c:a libvorbis -f matroska",
        "-c:a alac -f ipod",
        "-movflags empty_moov+default_base_moof -frag_duration 500000 -f mp4 -",
        "-ar 44100 -f adts",
    ];
    let mut files: Vec<_> = simple.into_iter().map(|arguments| (arguments, weather(arguments), 1)).collect();
    let mut unsized_wav = fixture("weather.wav");
    let data = find(&unsized_wav, b"data");
    [4, data + 4].into_iter().for_each(|at| unsized_wav[at..at + 4].fill(0));
    let mut false_rate = weather("-ar 22050 -f ipod");
    let entry = find(&false_rate, b"mp4a");
    false_rate[entry + 28..entry + 30].copy_from_slice(&44_100u16.to_be_bytes());
    // Artwork can hold anything, audio frames too.
    let artwork = [
        &b"ID3\x04\0\0\0\x48\0\0"[..],
        &fixture("weather.mp3").repeat(99)[..0x48 << 14],
        &fixture("weather.mp3"),
    ]
    .concat();
    let two_rates = |format: &str| {
        [weather(&format!("-ar 22050 {format}")), weather(&format!("-ar 48000 -ac 2 {format}"))].concat()
    };
    files.extend([
        ("sizes of zero", unsized_wav, 1),
        ("a false rate", false_rate, 1),
        ("a large tag", artwork, 1),
        ("video first", ffmpeg(&format!("{PICTURE} -i weather.wav -shortest -c:v mpeg4 -f mp4")), 1),
        ("browser", browser_webm(), 1),
        ("browser, twice", browser_webm().repeat(2), 2),
        ("MP3 at two rates", two_rates("-f mp3"), 2),
        ("ADTS at two rates", two_rates("-f adts"), 2),
        ("Vorbis at two rates", two_rates("-c:a libvorbis -f ogg"), 2),
        ("WAV at two rates", two_rates("-f wav"), 2),
    ]);
    files.into_iter().map(|(name, file, times)| (name.to_owned(), file, times)).collect()
}

/// With the codec that an error names.
fn foreign() -> Vec<(&'static str, Vec<u8>)> {
    vec![
        ("GSM", weather("-ar 8000 -c:a libgsm_ms -f wav")),
        ("G.722", weather("-c:a g722 -f wav -")),
        ("ADPCM", weather("-c:a adpcm_ima_wav -f wav")),
        ("WMA", weather("-ar 44100 -c:a wmav2 -f asf")),
        ("AAC", weather("-ar 44100 -af pan=5.1|FC=c0 -f ipod")),
        ("Opus", weather("-af pan=5.1|FC=c0 -c:a libopus -f ogg")),
        ("AC-3", weather("-ar 48000 -af pan=stereo|c0=c0|c1=-1*c0 -c:a ac3 -f matroska")),
        ("AVI", weather("-c:a mp3 -f avi")),
        ("transport stream", weather("-c:a aac -f mpegts")),
        ("Sun AU", weather("-f au")),
    ]
}

/// Frames of 20 ms that hold no speech. Common builds of ffmpeg cannot encode it.
fn amr(frames: usize) -> Vec<u8> {
    [b"#!AMR\n".to_vec(), [&[0x04][..], &[0; 12]].concat().repeat(frames)].concat()
}

async fn pool(settings: &[&str]) -> (Nats, Worker, async_nats::Client) {
    let nats = Nats::start("max_payload: 8MB").await;
    let (worker, client) = (Worker::real(&nats, settings).await, nats.client().await);
    (nats, worker, client)
}

async fn hear(client: &async_nats::Client, file: &[u8]) -> Value {
    ask(client, json!({"audio": bin(file), "language": "en"})).await
}

fn refuses(reply: &Value, code: &str, cause: &str) -> bool {
    reply["error"]["code"] == code
        && reply["error"]["message"].as_str().is_some_and(|text| text.contains(cause) && text.len() < 160)
}

#[tokio::test]
async fn common_files_need_no_ffmpeg_and_the_rest_say_that_they_do() {
    // To whisper-tiny, a word of the telephone formats is an even call.
    let (_nats, _worker, client) =
        pool(&["model.name=openai/whisper-base", "audio.ffmpeg=/absent/ffmpeg"]).await;
    for (name, file, times) in in_process() {
        let reply = hear(&client, &file).await;
        assert!(
            reply["warnings"] == json!([]) && words(&reply["text"]) == vec![WEATHER; times].join(" "),
            "{name}: {reply}"
        );
        let extra =
            reply["duration"].as_f64().unwrap() / times as f64 - weather_pcm().len() as f64 / 32_000.0;
        assert!((-0.1..0.2).contains(&if extra > 30.0 { extra - 33.0 } else { extra }), "{name}: {reply}");
    }
    for (codec, file) in foreign().into_iter().chain([("AMR", amr(50))]) {
        let reply = hear(&client, &file).await;
        assert!(
            refuses(&reply, "bad_audio", codec) && refuses(&reply, "bad_audio", "ffmpeg"),
            "{codec}: {reply}"
        );
    }
}

#[tokio::test]
async fn other_files_go_through_ffmpeg() {
    let (_nats, _worker, client) = pool(&["model.name=openai/whisper-base"]).await;
    for (codec, file) in foreign() {
        let reply = hear(&client, &file).await;
        assert!(reply["warnings"] == json!([]) && words(&reply["text"]) == WEATHER, "{codec}: {reply}");
    }
    let reply = hear(&client, &amr(50)).await;
    assert!(reply["text"] == "" && reply["duration"] == 1.0, "{reply}");
    let reply = hear(&client, &weather("-map 0 -map 0 -f mp4")).await;
    assert!(reply["warnings"][0].as_str().unwrap().contains("2 audio tracks"), "{reply}");
}

#[tokio::test]
async fn a_cut_off_file_gives_its_words_and_a_warning_and_a_useless_one_a_short_error() {
    let (_nats, _worker, client) = pool(&[]).await;
    let formats = [
        "-f wav",
        "-f mp3",
        "-f mp3 -",
        "-f adts",
        "-f flac",
        "-f aiff",
        "-c:a libopus -f ogg",
        "-c:a libopus -f webm",
        "-movflags faststart -f mp4",
        "-movflags empty_moov -frag_duration 500000 -f mp4",
        "-c:a g722 -f wav",
        "-ar 44100 -c:a wmav2 -f asf",
    ];
    for (name, file) in
        formats.map(|format| (format, weather(format))).into_iter().chain([("browser", browser_webm())])
    {
        let reply = hear(&client, &file[..file.len() * 7 / 10 + 1]).await;
        assert!(reply["warnings"].as_array().is_some_and(|all| all.len() == 1), "{name}: {reply}");
        assert!(words(&reply["text"]).starts_with("the weather"), "{name}: {reply}");
    }
    let mut holed = weather("-c:a libopus -cluster_time_limit 200 -f webm");
    let first_block = find(&holed, b"\x1f\x43\xb6\x75") + 12;
    holed[first_block..first_block + 300].fill(0);
    let reply = hear(&client, &holed).await;
    assert!(reply["warnings"][0].is_string() && words(&reply["text"]).ends_with("morning"), "{reply}");
    // A playlist must not be followed, whatever it hides behind.
    let playlist = format!("ffconcat version 1.0\n#\x01\nfile '{}'\n", fixture_path("weather.wav").display());
    for (file, cause) in [
        (Vec::new(), "empty"),
        (b"<html>Not found</html>".to_vec(), "text"),
        (playlist.into_bytes(), "not audio"),
        (ffmpeg(&format!("{PICTURE} -frames 1 -f image2 -c:v png")), "not audio"),
        (std::iter::repeat_with(|| fastrand::u8(..)).take(50_000).collect(), "not audio"),
        (fixture("weather.wav")[..30].to_vec(), "header"),
        (fixture("weather.m4a")[..9000].to_vec(), "index"),
        (ffmpeg(&format!("{PICTURE} -t 1 -c:v mpeg4 -f mp4")), "no audio track"),
        (ffmpeg(&format!("{PICTURE} -t 1 -c:v mpeg4 -f avi")), "no audio track"),
    ] {
        let reply = hear(&client, &file).await;
        assert!(refuses(&reply, "bad_audio", cause), "{cause}: {reply}");
    }
}

#[tokio::test]
async fn limits_hold_for_small_files_that_decode_to_much() {
    let (_nats, _worker, client) =
        pool(&["limits.max_audio_seconds=600", "limits.max_object_bytes=30MB"]).await;
    let quiet = |seconds: usize, format: &str| {
        ffmpeg(&format!("-f lavfi -i anullsrc=r=8000:cl=mono -t {seconds} {format}"))
    };
    let header = |at: usize, value: &[u8]| {
        let mut file = fixture("weather.wav");
        file[at..at + value.len()].copy_from_slice(value);
        file
    };
    for (file, cause) in [
        (quiet(700, "-frame_size 65535 -f flac -"), "max_audio_seconds"),
        (quiet(100, "-frame_size 65535 -f flac").repeat(7), "max_audio_seconds"),
        (quiet(700, "-f wv"), "max_audio_seconds"),
        (quiet(500, "-ac 2 -f wv"), "max_object_bytes"),
        (quiet(1, "-c:a g722 -f wav").repeat(17), "16 parts"),
        (header(22, &[99, 0]), "99 channels"),
        (header(24, &[0, 0, 16, 0]), "sample rate"),
    ] {
        let reply = hear(&client, &file).await;
        assert!(refuses(&reply, "too_large", cause), "{cause}: {reply}");
    }
    assert_eq!(hear(&client, &quiet(600, "-f mp3")).await["text"], "");
    let (_nats, _worker, client) = pool(&["audio.ffmpeg_timeout_s=0.001"]).await;
    assert!(refuses(&hear(&client, &amr(100_000)).await, "too_large", "ffmpeg_timeout_s"));
}

#[tokio::test]
async fn any_exit_code_of_ffmpeg_means_bad_audio_unless_it_was_stopped() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::TempDir::new().unwrap();
    let program = folder.path().join("ffmpeg");
    let (_nats, _worker, client) = pool(&[&format!("audio.ffmpeg={}", program.display())]).await;
    let stopped =
        "yes noise | head -c 900000 >&2; echo 'Exiting normally, received signal 15.' >&2; exit 255";
    for (script, code) in [
        ("exit 255", "bad_audio"),
        ("exit 183", "bad_audio"),
        ("kill -SEGV $$", "bad_audio"),
        ("echo '    title : Exiting normally, received signal' >&2; exit 255", "bad_audio"),
        (stopped, "internal"),
        ("kill -KILL $$", "internal"),
    ] {
        std::fs::write(&program, format!("#!/bin/sh\n{script}\n")).unwrap();
        std::fs::set_permissions(&program, std::fs::Permissions::from_mode(0o755)).unwrap();
        assert_eq!(hear(&client, &amr(50)).await["error"]["code"], code, "{script}");
    }
}
