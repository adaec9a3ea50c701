//! Writes a Whisper checkpoint as a whisper.cpp file in f16.

use std::io::Write;

use anyhow::{Context, Result, ensure};

use super::checkpoint::Checkpoint;
use super::file::{self, Header, MAGIC};
use super::layout::{Dims, Expected, FFT_BINS, POSITIONS, Storage};
use crate::checkpoint::conversion::{Conversion, Tensors, find_tensor, to_f32, write_values};
use crate::common::mel_filters;
use crate::ggml::Type;
use crate::ops::TensorFile;

/// Part of a converted file's name: raise it when the output changes.
const VERSION: u32 = 1;
const EMBEDDING: &str = "decoder.embed_tokens.weight";
const OUTPUT: &str = "proj_out.weight";

pub fn cached(checkpoint: &Checkpoint, conversion: &Conversion) -> Result<(Header, TensorFile)> {
    let key = [format!("{VERSION} {:?}", checkpoint.dims).into_bytes(), checkpoint.tokens.join(&0)].concat();
    conversion.cached(&key, file::open, |tensors, out| write(checkpoint, tensors, out))
}

fn write(checkpoint: &Checkpoint, mut tensors: Tensors, out: &mut impl Write) -> Result<()> {
    // The two are one matrix, and a checkpoint may store it under either name.
    if let Some(output) = tensors.remove(OUTPUT) {
        let embedding = tensors.entry(EMBEDDING.to_owned()).or_insert(output.clone());
        ensure!(
            embedding.data() == output.data(),
            "{OUTPUT} differs from {EMBEDDING}, which whisper.cpp cannot represent"
        );
    }

    let dims = &checkpoint.dims;
    write_header(out, dims, &checkpoint.tokens)?;
    for expected in dims.tensors() {
        let name = &expected.checkpoint_name;
        let tensor = find_tensor(&tensors, name, &expected.shape)?;
        let kind = write_tensor_header(out, &expected)?;
        let write = |bytes| write_values(out, kind, &to_f32(tensor.dtype(), bytes)?);
        tensor.data().chunks(1 << 18).try_for_each(write).with_context(|| format!("the tensor {name}"))?;
    }
    Ok(())
}

pub fn write_header(out: &mut impl Write, dims: &Dims, tokens: &[Vec<u8>]) -> Result<()> {
    write_numbers(out, &[MAGIC, dims.vocab, POSITIONS, dims.width, dims.heads, dims.encoder_layers])?;
    write_numbers(out, &[dims.context, dims.width, dims.heads, dims.decoder_layers, dims.mels])?;
    write_numbers(out, &[Type::F16.id(), dims.mels, FFT_BINS])?;
    out.write_all(bytemuck::cast_slice(&mel_filters(dims.mels, FFT_BINS)))?;
    write_numbers(out, &[tokens.len()])?;
    for token in tokens {
        write_numbers(out, &[token.len()])?;
        out.write_all(token)?;
    }
    Ok(())
}

/// Returns the type of the values that must follow.
pub fn write_tensor_header(out: &mut impl Write, expected: &Expected) -> Result<Type> {
    let kind = if expected.storage == Storage::F32 { Type::F32 } else { Type::F16 };
    write_numbers(out, &[expected.shape.len(), expected.name.len(), kind.id()])?;
    write_numbers(out, &expected.shape.iter().rev().copied().collect::<Vec<_>>())?;
    out.write_all(expected.name.as_bytes())?;
    Ok(kind)
}

fn write_numbers(out: &mut impl Write, numbers: &[usize]) -> std::io::Result<()> {
    numbers.iter().try_for_each(|number| out.write_all(&(*number as u32).to_le_bytes()))
}
