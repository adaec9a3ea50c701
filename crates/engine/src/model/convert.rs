//! Writes a checkpoint as a whisper.cpp file in f16, once for all replicas that share a cache.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use sha2::{Digest, Sha256};

use super::checkpoint::Checkpoint;
use super::file::{self, MAGIC, ModelFile};
use super::layout::{Dims, Expected, FFT_BINS, POSITIONS, Storage};
use super::mel_filters;
use crate::ggml::Type;

/// Part of a converted file's name: raise it when the output changes.
const VERSION: u32 = 1;
const EMBEDDING: &str = "decoder.embed_tokens.weight";
const OUTPUT: &str = "proj_out.weight";

pub fn cached(checkpoint: &Checkpoint, name: &str, cache_dir: &Path) -> Result<ModelFile> {
    let folder = cache_dir.join("models");
    let label = Path::new(name).file_name().map_or("model".into(), |name| name.to_string_lossy());
    let path = folder.join(format!("{label}-{}.bin", fingerprint(checkpoint)?));
    if let Ok(file) = ModelFile::open(&path) {
        return Ok(file);
    }
    let lock = fs::create_dir_all(&folder).and_then(|()| File::create(path.with_extension("lock")));
    let lock = lock.with_context(|| {
        format!("cannot write to {}; set model.cache_dir to a writable folder", folder.display())
    })?;
    lock.lock()?;
    if let Ok(file) = ModelFile::open(&path) {
        return Ok(file);
    }
    tracing::info!(to = %path.display(), "converting the model");
    // The lock makes this name ours, and a later start overwrites what a killed one left.
    let partial = path.with_extension("partial");
    let written = write(checkpoint, &partial).and_then(|()| Ok(fs::rename(&partial, &path)?));
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written.with_context(|| format!("cannot convert the checkpoint {}", checkpoint.folder.display()))?;
    ModelFile::open(&path)
}

/// Changes whenever the converted file would, without reading the weights.
fn fingerprint(checkpoint: &Checkpoint) -> Result<String> {
    let mut hash = Sha256::new();
    hash.update(format!("{VERSION} {:?}", checkpoint.dims));
    hash.update(checkpoint.tokens.join(&0));
    for path in &checkpoint.weights {
        let path = path.canonicalize()?;
        let metadata = path.metadata()?;
        // The hub's cache names a file by its content, and may be moved or copied into an image.
        if path.parent().is_some_and(|parent| parent.ends_with("blobs")) {
            hash.update(format!("{:?} {}", path.file_name(), metadata.len()));
        } else {
            hash.update(format!("{path:?} {} {:?}", metadata.len(), metadata.modified()?));
        }
    }
    Ok(format!("{:.16x}", hash.finalize()))
}

fn write(checkpoint: &Checkpoint, path: &Path) -> Result<()> {
    let maps = checkpoint.weights.iter().map(|path| file::map(path)).collect::<Result<Vec<_>>>()?;
    let mut tensors = HashMap::new();
    for (map, path) in maps.iter().zip(&checkpoint.weights) {
        let shard = SafeTensors::deserialize(map)
            .with_context(|| format!("{} is cut off or not a safetensors file", path.display()))?;
        tensors.extend(
            shard
                .tensors()
                .into_iter()
                .map(|(name, view)| (name.trim_start_matches("model.").to_owned(), view)),
        );
    }
    // The two are one matrix, and a checkpoint may store it under either name.
    if let Some(output) = tensors.remove(OUTPUT) {
        let embedding = tensors.entry(EMBEDDING.to_owned()).or_insert(output.clone());
        ensure!(
            embedding.data() == output.data(),
            "{OUTPUT} differs from {EMBEDDING}, which whisper.cpp cannot represent"
        );
    }

    let dims = &checkpoint.dims;
    let mut out = BufWriter::new(File::create(path)?);
    write_header(&mut out, dims, &checkpoint.tokens)?;
    for expected in dims.tensors() {
        let name = &expected.checkpoint_name;
        let tensor = tensors.get(name).with_context(|| format!("the tensor {name} is missing"))?;
        write_tensor(&mut out, &expected, tensor).with_context(|| format!("the tensor {name}"))?;
    }
    Ok(out.into_inner()?.sync_all()?)
}

pub fn write_header(out: &mut impl Write, dims: &Dims, tokens: &[Vec<u8>]) -> Result<()> {
    write_numbers(out, &[MAGIC, dims.vocab, POSITIONS, dims.width, dims.heads, dims.encoder_layers])?;
    write_numbers(
        out,
        &[dims.context, dims.width, dims.heads, dims.decoder_layers, dims.mels, Type::F16.id()],
    )?;
    write_numbers(out, &[dims.mels, FFT_BINS])?;
    out.write_all(bytemuck::cast_slice(&mel_filters::filters(dims.mels)))?;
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

fn write_tensor(out: &mut impl Write, expected: &Expected, tensor: &TensorView) -> Result<()> {
    let sizes = |shape: &[usize]| -> Vec<usize> { shape.iter().copied().filter(|size| *size != 1).collect() };
    ensure!(
        sizes(tensor.shape()) == sizes(&expected.shape),
        "its shape is {:?}, but config.json implies {:?}",
        tensor.shape(),
        expected.shape
    );
    let kind = write_tensor_header(out, expected)?;
    for bytes in tensor.data().chunks(1 << 18) {
        let values: Vec<f32> = match tensor.dtype() {
            Dtype::F32 => bytemuck::pod_collect_to_vec(bytes),
            Dtype::F16 => bytemuck::pod_collect_to_vec::<_, f16>(bytes).to_f32_vec(),
            Dtype::BF16 => bytemuck::pod_collect_to_vec::<_, bf16>(bytes).to_f32_vec(),
            other => bail!("its type is {other:?}, not f32, f16 or bf16"),
        };
        let largest = f16::MAX.to_f32();
        ensure!(values.iter().all(|value| value.abs() <= largest), "it holds NaN, infinite or huge values");
        if kind == Type::F32 {
            out.write_all(bytemuck::cast_slice(&values))?;
        } else {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(&values);
            out.write_all(bytemuck::cast_slice(&halves))?;
        }
    }
    Ok(())
}

fn write_numbers(out: &mut impl Write, numbers: &[usize]) -> std::io::Result<()> {
    numbers.iter().try_for_each(|number| out.write_all(&(*number as u32).to_le_bytes()))
}
