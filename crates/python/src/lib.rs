//! `whisperq._native`, under the package in `python/whisperq`.
//!
//! No Rust thread ever takes the GIL. A call starts a task and returns, and all that comes of it goes into one queue, which a
//! Python thread reads. So Python does all the waiting, and Ctrl-C and asyncio work as they do for any future.

#[cfg(target_os = "linux")]
mod allocator;
mod backend;
mod bar;
mod events;
mod inputs;
mod logging;
mod stream;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use whisperq_core::transcript::{convert_subtitles, paragraphs_text};
use whisperq_protocol::request::PcmEncoding;
use whisperq_protocol::{Reply, Subtitles};

/// Runs the `whisperq` command, and returns its exit status. `program` starts that command again.
#[pyfunction]
fn run(py: Python, arguments: Vec<OsString>, program: PathBuf) -> u8 {
    py.detach(|| whisperq::embedding::run_as(program, arguments))
}

/// For 32-bit floats.
#[pyfunction]
fn wav_header(sampling_rate: u32, channels: u16) -> Vec<u8> {
    PcmEncoding::F32Le.wav_header(sampling_rate as usize, channels.into())
}

#[pyfunction]
fn subtitles_as(text: &str, is_srt: bool) -> String {
    convert_subtitles(text, if is_srt { Subtitles::Srt } else { Subtitles::Vtt })
}

/// A reply in JSON, as `--format text` prints it.
#[pyfunction]
fn readable(reply: &str) -> PyResult<String> {
    let reply: Reply =
        serde_json::from_str(reply).map_err(|error| PyValueError::new_err(error.to_string()))?;
    Ok(paragraphs_text(&reply).unwrap_or(reply.text))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::backend::{Backend, connect, load};
    #[pymodule_export]
    use super::bar::Bar;
    #[pymodule_export]
    use super::events::{Task, next_event, stop_events};
    #[pymodule_export]
    use super::stream::Stream;
    #[pymodule_export]
    use super::{readable, run, subtitles_as, wav_header};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
