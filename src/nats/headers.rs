//! Reads a message's headers.

use async_nats::HeaderMap;
use whisperq_protocol::{Encoding, names};

/// Header names are read in any letter case.
pub fn header<'a>(headers: Option<&'a HeaderMap>, wanted: &str) -> Option<&'a str> {
    let (_, values) =
        headers?.iter().find(|(name, _)| AsRef::<str>::as_ref(name).eq_ignore_ascii_case(wanted))?;
    Some(values.last()?.as_str())
}

pub fn is_set(headers: Option<&HeaderMap>, name: &str) -> bool {
    header(headers, name).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}

pub fn encoding(headers: Option<&HeaderMap>) -> Encoding {
    Encoding::from_accept(header(headers, names::ACCEPT))
}
