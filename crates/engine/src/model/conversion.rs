//! Converts a checkpoint's safetensors once, for all replicas that share a cache.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use sha2::{Digest, Sha256};

use super::tensor::map;
use super::{hub, lock};
use crate::ggml::Type;

/// By name, without any leading `model.`.
pub type Tensors<'a> = HashMap<String, TensorView<'a>>;

pub struct Conversion<'a> {
    /// As the settings give it.
    pub name: &'a str,
    pub folder: &'a Path,
    pub weights: &'a [PathBuf],
    /// All that the result depends on, besides the weights.
    pub key: &'a [u8],
}

impl Conversion<'_> {
    /// Calls `write` only if the cache holds nothing that is intact and that `open` takes.
    pub fn cached<T>(
        &self,
        cache_dir: &Path,
        open: impl Fn(&Path) -> Result<T>,
        write: impl FnOnce(Tensors, &mut BufWriter<File>) -> Result<()>,
    ) -> Result<T> {
        let folder = cache_dir.join("models");
        let label = Path::new(self.name).file_name().map_or("model".into(), |name| name.to_string_lossy());
        let path = folder.join(format!("{label}-{}.bin", self.fingerprint()?));
        let record = path.with_extension("crc32");
        let intact = || {
            ensure!(fs::read_to_string(&record)?.trim() == checksum(&path)?, "its checksum is wrong");
            open(&path)
        };
        if let Ok(file) = intact() {
            return Ok(file);
        }
        let lock = fs::create_dir_all(&folder).and_then(|()| lock::acquire(&path.with_extension("lock")));
        let lock = lock.and_then(|lock| tempfile::tempfile_in(&folder).map(|_| lock));
        let _lock = match lock {
            Ok(lock) => lock,
            // The first release wrote no checksums, and its caches may have been built into read-only images.
            Err(_) if path.exists() && !record.exists() => {
                tracing::warn!(file = %path.display(), "the converted model has no checksum, and cannot be given one");
                return open(&path);
            }
            Err(error) => {
                let damage = if path.exists() {
                    format!("{} is damaged, and whisperq ", path.display())
                } else {
                    String::new()
                };
                bail!(
                    "{damage}cannot write to {}; set model.cache_dir to a writable folder: {error}",
                    folder.display()
                )
            }
        };
        match intact() {
            Ok(file) => return Ok(file),
            Err(error) if path.exists() && record.exists() => {
                tracing::warn!(file = %path.display(), cause = format!("{error:#}"), "the converted model is damaged")
            }
            Err(_) => {}
        }
        tracing::info!(to = %path.display(), "converting the model");
        // The lock makes this name ours, and a later start overwrites what a killed one left.
        let partial = path.with_extension("partial");
        let written = self.write(&partial, write).and_then(|()| {
            fs::write(&record, checksum(&partial)?)?;
            Ok(fs::rename(&partial, &path)?)
        });
        if written.is_err() {
            let _ = fs::remove_file(&partial);
        }
        written.with_context(|| format!("cannot convert the checkpoint {}", self.folder.display()))?;
        open(&path)
    }

    /// Changes whenever the converted file would, without reading the weights.
    fn fingerprint(&self) -> Result<String> {
        let mut hash = Sha256::new_with_prefix(self.key);
        for path in self.weights {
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

    fn write(
        &self,
        path: &Path,
        write: impl FnOnce(Tensors, &mut BufWriter<File>) -> Result<()>,
    ) -> Result<()> {
        self.weights.iter().try_for_each(|path| hub::check_blob(path))?;
        let maps = self.weights.iter().map(|path| map(path)).collect::<Result<Vec<_>>>()?;
        let mut tensors = HashMap::new();
        for (map, path) in maps.iter().zip(self.weights) {
            let shard = SafeTensors::deserialize(map)
                .with_context(|| format!("{} is cut off or not a safetensors file", path.display()))?;
            let named = shard.tensors().into_iter();
            tensors.extend(named.map(|(name, view)| (name.trim_start_matches("model.").to_owned(), view)));
        }
        let mut out = BufWriter::new(File::create(path)?);
        write(tensors, &mut out)?;
        Ok(out.into_inner()?.sync_all()?)
    }
}

/// It is read, not mapped, so that the file does not count as this process's memory.
fn checksum(path: &Path) -> std::io::Result<String> {
    let (mut file, mut sum) =
        (BufReader::with_capacity(256 << 10, File::open(path)?), crc32fast::Hasher::new());
    while let bytes @ [_, ..] = file.fill_buf()? {
        sum.update(bytes);
        let count = bytes.len();
        file.consume(count);
    }
    Ok(format!("{:08x}", sum.finalize()))
}

/// Dimensions of 1 do not count.
pub fn check_shape(tensor: &TensorView, expected: &[usize]) -> Result<()> {
    let sizes = |shape: &[usize]| -> Vec<usize> { shape.iter().copied().filter(|size| *size != 1).collect() };
    ensure!(
        sizes(tensor.shape()) == sizes(expected),
        "its shape is {:?}, but config.json implies {expected:?}",
        tensor.shape()
    );
    Ok(())
}

pub fn to_f32(kind: Dtype, bytes: &[u8]) -> Result<Vec<f32>> {
    Ok(match kind {
        Dtype::F32 => bytemuck::pod_collect_to_vec(bytes),
        Dtype::F16 => bytemuck::pod_collect_to_vec::<_, f16>(bytes).to_f32_vec(),
        Dtype::BF16 => bytemuck::pod_collect_to_vec::<_, bf16>(bytes).to_f32_vec(),
        other => bail!("its type is {other:?}, not f32, f16 or bf16"),
    })
}

/// As f32, or else as f16.
pub fn write_values(out: &mut impl Write, kind: Type, values: &[f32]) -> Result<()> {
    let largest = f16::MAX.to_f32();
    ensure!(values.iter().all(|value| value.abs() <= largest), "it holds NaN, infinite or huge values");
    if kind == Type::F32 {
        return Ok(out.write_all(bytemuck::cast_slice(values))?);
    }
    let mut halves = vec![f16::ZERO; values.len()];
    halves.convert_from_f32_slice(values);
    Ok(out.write_all(bytemuck::cast_slice(&halves))?)
}
