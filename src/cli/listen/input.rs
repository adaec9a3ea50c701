//! Raw samples from standard input, as they are or through ffmpeg.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result, ensure};
use tokio::sync::mpsc::{self, Receiver, Sender};
use whisperq_audio::{Ffmpeg, begins_format};

/// Enough to know a stream of MP3 or AAC frames, and a quarter of a second of samples.
const HEAD_BYTES: u64 = 8 << 10;

/// Reads on a thread of its own. Nothing follows an error.
pub fn read(is_raw: bool, ffmpeg: Option<String>) -> Receiver<Result<Vec<u8>>> {
    let (sender, pieces) = mpsc::channel(4);
    std::thread::spawn(move || {
        decode(is_raw, ffmpeg, &sender).unwrap_or_else(|error| drop(sender.blocking_send(Err(error))));
    });
    pieces
}

fn decode(is_raw: bool, ffmpeg: Option<String>, pieces: &Sender<Result<Vec<u8>>>) -> Result<()> {
    let mut head = Vec::new();
    io::stdin().take(if is_raw { 1 } else { HEAD_BYTES }).read_to_end(&mut head)?;
    ensure!(!head.is_empty(), "no audio came on standard input");
    let is_raw = is_raw || !begins_format(&head);
    let mut input = io::Cursor::new(head).chain(io::stdin());
    if is_raw {
        return pass_on(input, pieces);
    }
    let program = ffmpeg.context("the input is not raw samples, and audio.ffmpeg is off")?;
    // Ctrl-C is for this process, and ffmpeg ends when its pipes close.
    let child = Ffmpeg::filter(&program).process_group(0).spawn();
    let mut child =
        child.with_context(|| format!("the input is not raw samples, and {program} cannot be run"))?;
    let (mut to_child, from_child) =
        child.stdin.take().zip(child.stdout.take()).context("ffmpeg has no pipes")?;
    std::thread::spawn(move || io::copy(&mut input, &mut to_child));
    pass_on(from_child, pieces)?;
    ensure!(
        child.wait()?.success(),
        "ffmpeg cannot read the input as a stream of audio; for a file, use `whisperq transcribe`"
    );
    Ok(())
}

fn pass_on(mut samples: impl Read, pieces: &Sender<Result<Vec<u8>>>) -> Result<()> {
    let mut buffer = vec![0; 32 << 10];
    loop {
        let count = samples.read(&mut buffer)?;
        if count == 0 || pieces.blocking_send(Ok(buffer[..count].to_vec())).is_err() {
            return Ok(());
        }
    }
}
