//! Matrices in a file that is mapped into memory.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use memmap2::Mmap;

use crate::ggml::Type;

/// A matrix in the file. A vector is one row; a convolution's row is `[input][tap]`.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub kind: Type,
    pub rows: usize,
    pub columns: usize,
    pub bytes: &'a [u8],
}

impl Tensor<'_> {
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let size = self.bytes.len() / self.rows;
        self.kind.to_f32(&self.bytes[row * size..][..size], out);
    }

    pub fn dot_row(&self, row: usize, values: &[f32]) -> f32 {
        let mut weights = vec![0.0; self.columns];
        self.read_row(row, &mut weights);
        dot(&weights, values)
    }

    pub fn to_f32(self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.kind.to_f32(self.bytes, &mut values);
        values
    }
}

/// A dot product in sixteen separate sums, which the compiler can keep in vectors.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks::<16>();
    let (b, b_rest) = b.as_chunks::<16>();
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

pub fn map(path: &Path) -> Result<Mmap> {
    let file = File::open(path)?;
    // SAFETY: a system call. Model files are replaced by renaming, never changed in place.
    Ok(unsafe { Mmap::map(&file) }?)
}

/// A matrix's place in a file.
#[derive(Clone)]
pub struct Location {
    pub kind: Type,
    pub rows: usize,
    pub columns: usize,
    pub bytes: Range<usize>,
}

/// A model's file. Its family has checked that every location lies within it.
pub struct TensorFile {
    pub path: PathBuf,
    pub locations: HashMap<String, Location>,
    pub map: Mmap,
}

impl TensorFile {
    /// `name` must be in the family's layout.
    pub fn tensor(&self, name: &str) -> Tensor<'_> {
        let Location { kind, rows, columns, bytes } = self.locations[name].clone();
        Tensor { kind, rows, columns, bytes: &self.map[bytes] }
    }

    pub fn bytes(&self) -> usize {
        self.map.len()
    }

    /// Stops counting the file's pages against this process, once an engine has its own copy.
    pub fn release_pages(&self) {
        // SAFETY: a system call. The mapping is read-only, so dropped pages read back the same.
        #[cfg(unix)]
        let _ = unsafe { self.map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }
}
