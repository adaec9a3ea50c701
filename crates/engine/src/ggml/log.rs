//! Sends ggml's and whisper.cpp's warnings and errors to `tracing`. Their other lines can hold transcripts and prompts,
//! and are dropped.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Once;

use whisper_rs_sys as sys;

pub fn install() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the callback needs no data, and lives as long as the process. whisper.cpp passes it on to ggml.
    INSTALLED.call_once(|| unsafe { sys::whisper_log_set(Some(forward), std::ptr::null_mut()) });
}

/// # Safety
/// `text` must be a C string.
unsafe extern "C" fn forward(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    match level {
        sys::ggml_log_level_GGML_LOG_LEVEL_WARN => tracing::warn!("{}", text.trim()),
        sys::ggml_log_level_GGML_LOG_LEVEL_ERROR => tracing::error!("{}", text.trim()),
        _ => {}
    }
}
