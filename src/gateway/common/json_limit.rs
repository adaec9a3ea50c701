//! A bound on what a caller's JSON takes in memory, where a value of two bytes becomes about a hundred.

use super::Failure;

/// Far more than any request's fields, or a Realtime session's with its tools.
const MAX_VALUES: usize = 10_000;

/// Counts the marks that come before a value, so the JSON need not be valid.
pub fn check(text: &[u8]) -> Result<(), Failure> {
    let mut rest = text;
    let mut count = 0;
    while let Some((byte, after)) = rest.split_first() {
        rest = if *byte == b'"' { after_string(after) } else { after };
        count += usize::from(matches!(byte, b',' | b'[' | b'{'));
        if count > MAX_VALUES {
            let message = format!("the JSON holds over {MAX_VALUES} values, which is the limit");
            return Err(whisperq_protocol::Error::too_large(message).into());
        }
    }
    Ok(())
}

fn after_string(mut text: &[u8]) -> &[u8] {
    while let Some(at) = memchr::memchr2(b'"', b'\\', text) {
        if text[at] == b'"' {
            return &text[at + 1..];
        }
        text = text.get(at + 2..).unwrap_or_default();
    }
    &[]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_count_and_what_strings_hold_does_not() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20 {
            let text: String =
                (0..40_000).map(|_| random.choice(['"', '\\', ',', '[', '{']).unwrap()).collect();
            let with = |count: usize| check(json!([text, vec![0; count]]).to_string().as_bytes()).is_ok();
            assert!(with(MAX_VALUES - 9) && !with(MAX_VALUES));
        }
    }
}
