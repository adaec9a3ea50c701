//! Times are those that a player shows, and the right track is transcribed.

use crate::common::media::ffmpeg;
use crate::common::*;

const PICTURE: &str = "-f lavfi -i testsrc=s=64x64:r=5:d=9";

async fn pool() -> (Nats, Worker, async_nats::Client) {
    let nats = Nats::plain().await;
    let (worker, client) = (Worker::real(&nats, &[]).await, nats.client().await);
    (nats, worker, client)
}

#[tokio::test]
async fn words_lie_where_a_player_has_them() {
    let (_nats, _worker, client) = pool().await;
    let late = |format: &str| ffmpeg(&format!("{PICTURE} -itsoffset 4 -i weather.wav -c:v mpeg4 {format}"));
    // The sentence twice, with no packets for 12 s between.
    let gap = |format: &str| {
        ffmpeg(&format!("-stream_loop 1 -i weather.wav -af asetpts=PTS+gte(T\\,2.55)*12/TB {format}"))
    };
    let thrice = |format: &str| ffmpeg(&format!("-stream_loop 2 -i weather.wav {format}"));
    let holed = |format: &str| {
        let mut file = thrice(format);
        let size = file.len();
        file[size * 38 / 100..size * 62 / 100].fill(0);
        file
    };
    let whole = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&whole, thrice("-f mp4")).unwrap();
    let trimmed = ffmpeg(&format!("-itsoffset -5.1 -i {} -c copy -f mp4", whole.path().display()));
    for (name, file, last_sentence, damaged) in [
        ("late in Matroska", late("-c:a aac -f matroska"), 4.0, false),
        ("an empty edit", late("-f mp4"), 4.0, false),
        ("late in a transport stream", late("-c:a mp2 -f mpegts"), 4.0, false),
        ("late beside H.264", late("-c:v libx264 -c:a ac3 -f mpegts"), 4.0, false),
        ("late beside H.264 in Matroska", late("-c:v libx264 -c:a ac3 -f matroska"), 4.0, false),
        ("a gap in WebM", gap("-c:a libopus -f webm"), 14.55, false),
        ("a gap in MP4", gap("-f mp4"), 14.55, false),
        ("a gap in a transport stream", gap("-c:a mp2 -f mpegts"), 14.55, false),
        (
            "a clock that starts at an hour",
            ffmpeg("-i weather.wav -output_ts_offset 3600 -c:a libopus -f webm"),
            0.0,
            false,
        ),
        ("an edit that hides two sentences", trimmed, 0.0, false),
        ("a hole in MP3", holed("-b:a 32k -f mp3"), 5.1, true),
        ("a hole in FLAC", holed("-f flac"), 5.1, true),
        ("a hole in WebM", holed("-c:a libopus -cluster_time_limit 200 -f webm"), 5.1, true),
    ] {
        let reply =
            ask(&client, json!({"audio": bin(&file), "language": "en", "word_timestamps": true})).await;
        let weather = list(&reply["words"]).iter().rfind(|word| words(&word["word"]) == "weather");
        let start = weather.and_then(|word| word["start"].as_f64()).unwrap_or(f64::NAN);
        assert!((start - 0.1 - last_sentence).abs() < 0.4, "{name}: {start} in {reply}");
        assert_eq!(list(&reply["warnings"]).len(), usize::from(damaged), "{name}: {reply}");
    }
}

#[tokio::test]
async fn a_track_is_chosen_by_number_then_language_then_flag() {
    let (_nats, _worker, client) = pool().await;
    let tracks = "-i german.opus -i weather.wav -i train.opus -map 0 -map 1 -map 2 -metadata:s:a:0 language=ger \
        -disposition:a:0 0 -disposition:a:1 default -disposition:a:2 0";
    for format in ["-c:a aac -f matroska", "-c:a aac -f mp4", "-c:a ac3 -ar 32000 -f matroska"] {
        let audio = bin(&ffmpeg(&format!("{tracks} {format}")));
        for (track, language, word) in
            [(None, None, "weather"), (None, Some("deu"), "morgen"), (Some(2), Some("en"), "station")]
        {
            let reply = ask(&client, json!({"audio": audio, "track": track, "language": language})).await;
            assert!(words(&reply["text"]).contains(word), "{format}: {reply}");
            assert_eq!(list(&reply["warnings"]).len(), usize::from(track.is_none()), "{format}: {reply}");
        }
        let reply = ask(&client, json!({"audio": audio, "track": 3})).await;
        assert!(reply["error"]["message"].as_str().unwrap().contains("has 3 audio tracks"), "{reply}");
    }
    assert_eq!(
        ask(&client, json!({"audio": bin(&fixture("weather.wav")), "track": 1})).await["error"]["code"],
        "bad_request"
    );
}

#[tokio::test]
async fn telephone_files_and_empty_recordings_are_read_for_what_they_are() {
    let (_nats, _worker, client) = pool().await;
    for (codec, tag) in [("-c:a g722", 0x64), ("-c:a g722", 0x65), ("-ar 8000 -c:a g726 -b:a 32k", 0x64)] {
        let mut file = ffmpeg(&format!("-i weather.wav {codec} -f wav"));
        file[20..22].copy_from_slice(&[tag, 0]);
        let reply = ask(&client, json!({"audio": bin(&file), "language": "en"})).await;
        assert!(words(&reply["text"]).contains("tomorrow morning"), "{codec}: {reply}");
    }
    // A frame of speech, a silence descriptor, and a frame without data.
    let [speech, descriptor, nothing] =
        [&[&[0x04][..], &[0; 12]].concat()[..], &[0x44, 0, 0, 0, 0, 0], &[0x7c]].map(<[u8]>::to_vec);
    let amr =
        [b"#!AMR\n".to_vec(), speech.repeat(25), descriptor, nothing.repeat(199), speech.repeat(25)].concat();
    let reply = ask(&client, json!({"audio": bin(&amr)})).await;
    assert!(reply["duration"] == 5.0 && reply["warnings"] == json!([]), "{reply}");

    for format in ["-c:a libopus -live 1 -f webm", "-f wav", "-c:a libopus -f ogg"] {
        let reply =
            ask(&client, json!({"audio": bin(&ffmpeg(&format!("-i weather.wav -frames:a 0 {format}")))}))
                .await;
        assert!(reply["error"]["message"].as_str().unwrap().contains("holds no audio"), "{format}: {reply}");
    }
}
