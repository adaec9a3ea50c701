//! Takes the base64 audio out of a JSON body in pieces, since a JSON parser would hold it whole.

use std::io::{BufRead, Read, Write};

use serde::de::IgnoredAny;
use whisperq_protocol::value::Value;
use whisperq_protocol::{Error, request};

use crate::gateway::common::Failure;

/// The most that the body may have besides its audio. The longest prompt and keywords take half of it, with every letter escaped.
const MAX_REST_BYTES: usize = 600 << 10;
/// Telling each key of that name from the real one reads the body so far again.
const MAX_NESTED_INPUTS: usize = 16;
const PIECE_BYTES: u64 = 64 << 10;

/// Writes the bytes that the string `inputs` stands for to `audio`. Gives the body with that string emptied.
pub fn extract(mut body: impl BufRead, audio: &mut impl Write) -> Result<Vec<u8>, Failure> {
    let mut rest = Vec::new();
    let mut is_found = false;
    let mut tries = 0..MAX_NESTED_INPUTS;
    while body.by_ref().take(PIECE_BYTES).read_until(b'"', &mut rest)? > 0 {
        if rest.len() > MAX_REST_BYTES {
            let message = format!(
                "besides base64 text in `inputs`, the body has over {MAX_REST_BYTES} bytes, which is the limit"
            );
            return Err(Error::too_large(message).into());
        }
        if !is_found && opens_inputs(&rest) && tries.next().is_some() && is_at_top(&rest) {
            is_found = true;
            decode(&mut body, audio)?;
            rest.push(b'"');
        }
    }
    Ok(rest)
}

fn opens_inputs(text: &[u8]) -> bool {
    let key = text.strip_suffix(b"\"").and_then(|text| text.trim_ascii_end().strip_suffix(b":"));
    key.is_some_and(|key| key.trim_ascii_end().ends_with(b"\"inputs\""))
}

/// Whether the string that has just opened is a field of the body itself.
fn is_at_top(text: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(&[request::without_mark(text), b"\"}"].concat()).is_ok()
}

/// Decodes up to and including the string's closing quote.
fn decode(body: &mut impl BufRead, audio: &mut impl Write) -> Result<(), Failure> {
    let wrong = || Failure::bad_request(None, "`inputs` is cut off, or is not a valid JSON string");
    let mut escaped = Vec::new();
    let mut encoded = String::new();
    let mut is_first = true;
    loop {
        if body.by_ref().take(PIECE_BYTES).read_until(b'"', &mut escaped)? == 0 {
            return Err(wrong());
        }
        // A data URL's media type may have quotes.
        if is_first && escaped.ends_with(b"\\\"") && escaped.len() < PIECE_BYTES as usize {
            continue;
        }
        let is_last = escaped.pop_if(|byte| *byte == b'"').is_some();
        // An escape has up to six bytes, and waits for the next piece if it may be cut in two.
        let tail = escaped.len().saturating_sub(5);
        let escape = escaped[tail..].iter().position(|byte| *byte == b'\\').filter(|_| !is_last);
        let waiting = escaped.split_off(escape.map_or(escaped.len(), |at| tail + at));
        let text: String =
            serde_json::from_slice(&[b"\"", &escaped[..], b"\""].concat()).map_err(|_| wrong())?;
        escaped = waiting;
        encoded
            .extend(if is_first { request::without_data_url(&text) } else { &text }.split_ascii_whitespace());
        is_first = false;
        // Four characters stand for three bytes.
        let whole = if is_last || !encoded.is_ascii() { encoded.len() } else { encoded.len() / 4 * 4 };
        audio.write_all(&request::read_bytes("inputs", Value::Text(encoded.drain(..whole).collect()))?)?;
        if is_last {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::*;

    use super::*;

    #[test]
    fn audio_comes_out_whole_however_it_is_escaped_and_wrapped() {
        for seed in 0..12 {
            let mut random = fastrand::Rng::with_seed(seed);
            let audio: Vec<u8> = (0..random.usize(..150_000)).map(|_| random.u8(..)).collect();
            let mut text = ["", r#"data:audio\/ogg;codecs=\"opus\";base64,"#][random.usize(..2)].to_owned();
            for letter in [BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD][random.usize(..2)].encode(&audio).chars()
            {
                match random.u8(..4) {
                    0 => text += &format!("\\u{:04x}", letter as u32),
                    1 => text += &format!("{letter}\\r\\n"),
                    _ => text.push(letter),
                }
            }
            let body = |inputs: &str| {
                format!(
                    r#"{{"parameters": {{"inputs": "x", "prompt": "\"inputs\": \"a"}}, "inputs" : "{inputs}", "more": 1}}"#
                )
            };
            let mut found = Vec::new();
            let rest = extract(body(&text).as_bytes(), &mut found).ok();
            assert!(found == audio && rest == Some(body("").into()), "seed {seed}");
        }
    }
}
