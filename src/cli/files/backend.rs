//! Where `transcribe` sends its files: to a pool, or to the models in this process.

use anyhow::Result;
use whisperq_protocol::{Options, Progress, Reply};

use super::inputs::Input;

pub trait Backend {
    /// Follows the error of a run that ends before any file is done.
    const ADVICE: &str = "";

    /// The inner error is that file's alone. The outer one ends the run.
    async fn transcribe_input(
        &self,
        input: &Input,
        options: &Options,
        on_progress: impl FnMut(Progress),
    ) -> Result<Result<Reply>>;
}
