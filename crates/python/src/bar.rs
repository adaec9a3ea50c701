//! A progress bar on standard error, which shows only in a terminal.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use pyo3::prelude::*;

#[pyclass(frozen, module = "whisperq._native")]
pub struct Bar(ProgressBar);

#[pymethods]
impl Bar {
    #[new]
    fn new(unit: String) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {prefix}, {eta} left")
            .expect("the template is valid");
        Self(
            ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr())
                .with_style(style)
                .with_prefix(unit),
        )
    }

    fn show(&self, done: u64, total: u64) {
        self.0.set_length(total);
        self.0.set_position(done);
    }

    fn clear(&self) {
        self.0.finish_and_clear();
    }
}
