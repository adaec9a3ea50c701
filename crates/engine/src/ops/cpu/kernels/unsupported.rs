//! For an architecture without tuned kernels, where ggml does all the arithmetic.

use super::{Kernels, WithSimd};

pub fn check_processor() -> anyhow::Result<()> {
    Ok(())
}

#[derive(Clone, Copy)]
pub struct InstructionSet(std::convert::Infallible);

impl InstructionSet {
    pub fn choose(_: Kernels) -> Option<Self> {
        None
    }

    pub fn dispatch<W: WithSimd>(self, _: W) -> W::Output {
        match self.0 {}
    }
}

pub fn prefetch<T>(_: *const T) {}

pub fn prefetch_far<T>(_: *const T) {}
