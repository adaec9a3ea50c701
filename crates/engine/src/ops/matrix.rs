//! Parameters as a model's file holds them, before a back end stores them its own way.

use super::Tensor;

/// A norm's parameters.
#[derive(Clone)]
pub struct Affine {
    pub gain: Vec<f32>,
    pub bias: Vec<f32>,
}

/// A linear layer in the file: one or more matrices stacked, with a row for each output.
pub struct Matrix<'a> {
    pub parts: Vec<Tensor<'a>>,
    pub bias: Option<Vec<f32>>,
    /// The norm whose result the layer multiplies, for a backend that merges the two.
    pub norm: Option<&'a Affine>,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Convolution,
    /// The output projection, which is the token embedding too.
    Embedding,
    /// An output projection of its own.
    Logits,
    /// A layer whose result is added to the decoder's residual.
    DecoderResidual,
    Other,
}

impl Matrix<'_> {
    pub fn outputs(&self) -> usize {
        self.parts.len() * self.parts[0].rows
    }

    pub fn inputs(&self) -> usize {
        self.parts[0].columns
    }

    /// A convolution's row comes tap by tap, to match inputs that are frames side by side.
    pub fn read_row(&self, output: usize, row: &mut [f32]) {
        let rows = self.parts[0].rows;
        self.parts[output / rows].read_row(output % rows, row);
        if self.role == Role::Convolution {
            let by_tap: Vec<f32> = (0..3).flat_map(|tap| row[tap..].iter().step_by(3)).copied().collect();
            row.copy_from_slice(&by_tap);
        }
    }
}
