//! Test audio, made with ffmpeg from the fixtures.

use std::process::Command;

use super::fixture_path;

/// Runs in the fixtures' folder and returns the output. With a last argument of `-`, ffmpeg writes
/// to a pipe and cannot go back to fill in sizes.
pub fn ffmpeg(arguments: &str) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new("ffmpeg");
    command
        .current_dir(fixture_path(""))
        .args(["-nostdin", "-v", "error", "-y"])
        .args(arguments.split_whitespace());
    let output = command.args((!arguments.ends_with(" -")).then_some(file.path())).output();
    let output = output.expect("ffmpeg runs; scripts/test installs it");
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    [output.stdout, std::fs::read(file).unwrap()].concat()
}

/// 16 kHz, mono, s16le.
pub fn pcm(input: &str) -> Vec<u8> {
    ffmpeg(&format!("{input} -ar 16000 -ac 1 -f s16le"))
}

/// `pcm` of a fixture, with its pauses cut out.
pub fn breathless(name: &str) -> Vec<u8> {
    let filter = "silenceremove=start_periods=1:start_threshold=0.003:stop_periods=-1:stop_duration=0.1:stop_threshold=0.005";
    pcm(&format!("-i {name} -af {filter}"))
}

pub fn silence(seconds: usize) -> Vec<u8> {
    vec![0; seconds * 32_000]
}

/// Plucked notes with overtones, which pass for a voice until the model has heard them.
pub fn tune(seconds: usize) -> Vec<u8> {
    let pitch =
        |note: usize| 220.0 * 2f64.powf([0.0, 7.0, 3.0, 10.0, 5.0, 12.0, 8.0][note * note % 7] / 12.0);
    let sample = |at: usize| {
        let time = (at % 6400) as f64 / 16_000.0;
        let overtone =
            |n: u8| (time * pitch(at / 6400) * f64::from(n) * std::f64::consts::TAU).sin() / f64::from(n);
        (((1..9).map(overtone).sum::<f64>() * (-4.0 * time).exp() * 5000.0) as i16).to_le_bytes()
    };
    (0..seconds * 16_000).flat_map(sample).collect()
}
