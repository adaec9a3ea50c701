//! `whisperq._native`, under the package in `python/whisperq`.
//!
//! No Rust thread ever takes the GIL. A call starts a task and returns, and all that comes of it goes into one queue, which a
//! Python thread reads. So Python does all the waiting, and Ctrl-C and asyncio work as they do for any future.

#[cfg(target_os = "linux")]
mod allocator;
mod backend;
mod bar;
mod events;
mod functions;
mod inputs;
mod logging;
mod stream;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::backend::{Backend, connect, load};
    #[pymodule_export]
    use super::bar::Bar;
    #[pymodule_export]
    use super::events::{Task, next_event, stop_events};
    #[pymodule_export]
    use super::functions::{readable, run, subtitles_as, wav_header};
    #[pymodule_export]
    use super::stream::Stream;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
