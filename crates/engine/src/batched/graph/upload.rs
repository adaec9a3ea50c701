//! Puts the model's parameters on the device, in the form that needs the fewest operations.

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::ThreadPool;
use rayon::prelude::*;

use super::cache::text_room;
use super::ops::{Linear, TILE};
use crate::batched::weights::{Matrix, Role, Weights};
use crate::ggml::{Device, Error, Program, Resident, Scratch, Type};
use crate::model::Model;

pub struct Parameters {
    /// A norm's gain and bias are part of the product after it.
    pub weights: Weights<Linear, ()>,
    pub audio_positions: Resident,
    pub text_positions: Resident,
    pub tokens: Resident,
    /// For each position in the text, the mask that hides later ones.
    pub causal_mask: Resident,
    /// Two rows to add to the logits, which leave only the text tokens that may be chosen: usually,
    /// and as the first.
    pub suppress: Resident,
}

impl Parameters {
    /// `step_rows` is the most rows that a step will have.
    pub fn upload(
        model: &Model,
        device: &Device,
        pool: &ThreadPool,
        step_rows: usize,
    ) -> Result<Self, Error> {
        let dims = model.dims();
        let linear = |matrix: Matrix| {
            let layer = upload_linear(device, pool, &matrix, step_rows);
            model.file.release_pages();
            layer
        };
        let weights = Weights::load(&model.file, linear, |_| ())?;
        let table = |name: &str| Resident::from_f32(device, dims.width, &model.file.tensor(name).to_f32());
        let tokens = if can_look_up(device, &weights.output.weight) {
            weights.output.weight.clone()
        } else {
            table("decoder.token_embedding.weight")?
        };

        let room = text_room(dims);
        let hidden = |at: usize| if at % room > at / room { f32::NEG_INFINITY } else { 0.0 };
        let (vocab, logits) = (&model.vocab, dims.vocab.next_multiple_of(TILE));
        let mut usual = vec![0.0; vocab.special.end as usize];
        usual.resize(logits, f32::NEG_INFINITY);
        vocab.suppressed.iter().for_each(|token| usual[*token as usize] = f32::NEG_INFINITY);
        let mut opening = usual.clone();
        vocab.blank.iter().for_each(|token| opening[*token as usize] = f32::NEG_INFINITY);
        Ok(Self {
            audio_positions: table("encoder.positional_embedding")?,
            text_positions: table("decoder.positional_embedding")?,
            causal_mask: Resident::from_f32(
                device,
                room,
                &(0..room * dims.context).map(hidden).collect::<Vec<_>>(),
            )?,
            suppress: Resident::from_f32(device, logits, &[usual, opening].concat())?,
            weights,
            tokens,
        })
    }
}

/// CUDA cannot read single rows of every quantised type.
fn can_look_up(device: &Device, table: &Resident) -> bool {
    let built = Program::build(Scratch::new(device), 8, |graph| {
        graph.compute(graph.resident(table).get_rows(graph.indices(1, 1).1));
    });
    built.is_ok()
}

/// A matrix keeps the file's type. The norm before it is folded in, unless that would mean quantising
/// again or the matrix is also the token embedding.
fn upload_linear(
    device: &Device,
    pool: &ThreadPool,
    matrix: &Matrix,
    step_rows: usize,
) -> Result<Linear, Error> {
    let (inputs, outputs, kind) = (matrix.inputs(), matrix.outputs(), matrix.parts[0].kind);
    let is_kept = kind.is_quantised() || matrix.role == Role::Embedding;
    let (kept_norm, folded_norm) = if is_kept { (matrix.norm, None) } else { (None, matrix.norm) };
    // GPUs multiply far more slowly by a matrix with an odd number of rows, as a vocabulary has.
    let rows = if matrix.role == Role::Embedding { outputs.next_multiple_of(TILE) } else { outputs };
    let weight = Resident::new(device, kind, inputs, rows)?;
    weight.clear(outputs..rows);
    let mut bias = matrix.bias.clone();

    if folded_norm.is_some() || matrix.role == Role::Convolution {
        let bias = bias.get_or_insert_with(|| vec![0.0; outputs]);
        let mut values = vec![0.0; outputs * inputs];
        pool.install(|| {
            values.par_chunks_mut(inputs).zip(bias).enumerate().for_each(|(output, (row, bias))| {
                matrix.read_row(output, row);
                if let Some(norm) = folded_norm {
                    *bias += row.iter().zip(&norm.bias).map(|(weight, shift)| weight * shift).sum::<f32>();
                    row.iter_mut().zip(&norm.gain).for_each(|(weight, gain)| *weight *= gain);
                }
            })
        });
        if kind == Type::F16 {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(&values);
            weight.write(0, &halves);
        } else {
            weight.write(0, &values);
        }
    } else {
        matrix.parts.iter().enumerate().for_each(|(index, part)| weight.write(index * part.rows, part.bytes));
    }

    let vector = |values: &[f32]| Resident::from_f32(device, values.len(), values);
    let repeated = bias.as_ref().filter(|_| matrix.role == Role::DecoderResidual);
    Ok(Linear {
        norm: kept_norm.map(|norm| Ok([vector(&norm.gain)?, vector(&norm.bias)?])).transpose()?,
        weight,
        bias: bias.as_deref().map(vector).transpose()?,
        bias_rows: repeated
            .map(|bias| Resident::from_f32(device, outputs, &bias.repeat(step_rows)))
            .transpose()?,
    })
}
