//! What the package asks of Rust without a task.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use whisperq_core::transcript::{convert_subtitles, paragraphs_text};
use whisperq_protocol::request::PcmEncoding;
use whisperq_protocol::{Reply, Subtitles};

/// Runs the `whisperq` command, and returns its exit status. `program` starts that command again.
#[pyfunction]
pub fn run(py: Python, arguments: Vec<OsString>, program: PathBuf) -> u8 {
    py.detach(|| whisperq::embedding::run_as(program, arguments))
}

/// For 32-bit floats.
#[pyfunction]
pub fn wav_header(sampling_rate: u32, channels: u16) -> Vec<u8> {
    PcmEncoding::F32Le.wav_header(sampling_rate as usize, channels.into())
}

#[pyfunction]
pub fn subtitles_as(text: &str, is_srt: bool) -> String {
    convert_subtitles(text, if is_srt { Subtitles::Srt } else { Subtitles::Vtt })
}

/// A reply in JSON, as `--format text` prints it.
#[pyfunction]
pub fn readable(reply: &str) -> PyResult<String> {
    let reply: Reply =
        serde_json::from_str(reply).map_err(|error| PyValueError::new_err(error.to_string()))?;
    Ok(paragraphs_text(&reply).unwrap_or(reply.text))
}
