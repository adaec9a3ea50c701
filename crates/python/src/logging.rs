//! Passes the library's log on to Python's `logging`.

use std::io::{self, Write};

use tracing::{Level, Metadata};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::fmt::{self, MakeWriter};
use tracing_subscriber::prelude::*;

use crate::events::{Payload, post};

/// With Python's number for the level.
struct Lines(u8);

pub fn start() {
    let is_wanted = |info: &Metadata| {
        info.is_event() && info.target().starts_with("whisperq") && *info.level() <= Level::INFO
    };
    let lines = fmt::layer()
        .without_time()
        .with_level(false)
        .with_target(false)
        .with_ansi(false)
        .with_writer(Lines(0));
    let _ = tracing_subscriber::registry().with(lines.with_filter(filter_fn(is_wanted))).try_init();
}

impl MakeWriter<'_> for Lines {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0)
    }

    fn make_writer_for(&self, info: &Metadata) -> Self {
        Self(match *info.level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        })
    }
}

impl Write for Lines {
    /// A line comes whole.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        post(0, "log", Payload::json(&(self.0, String::from_utf8_lossy(line).trim())));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
