//! Converts a checkpoint's safetensors once, for all replicas that share a cache.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use sha2::{Digest, Sha256};
use whisperq_hub::{check_blob, is_blob, lock};

use super::folder::{check_weights, weight_files};
use crate::common::ModelSettings;
use crate::ggml::Type;
use crate::ops::tensor::map;

/// A checkpoint's tensors by name, without any leading `model.`.
pub type Tensors<'a> = HashMap<String, TensorView<'a>>;

pub struct Conversion<'a> {
    pub settings: &'a ModelSettings,
    folder: PathBuf,
    weights: Vec<PathBuf>,
}

impl<'a> Conversion<'a> {
    pub fn new(settings: &'a ModelSettings, folder: PathBuf) -> Result<Self> {
        let unread = Self { settings, folder, weights: Vec::new() };
        unread.read(check_weights)?;
        Ok(Self { weights: unread.read(weight_files)?, ..unread })
    }

    /// Calls `read` with the checkpoint's folder, and names that folder in any error.
    pub fn read<T>(&self, read: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        read(&self.folder).with_context(|| format!("the checkpoint {} cannot be used", self.folder.display()))
    }

    /// Calls `write` only if the cache holds no intact file that `open` takes. `key` is all that the file depends
    /// on, besides the weights.
    pub fn cached<T>(
        &self,
        key: &[u8],
        open: impl Fn(&Path) -> Result<T>,
        write: impl FnOnce(Tensors, &mut BufWriter<File>) -> Result<()>,
    ) -> Result<T> {
        let folder = self.settings.cache_dir.join("models");
        let label =
            Path::new(&self.settings.name).file_name().map_or("model".into(), |name| name.to_string_lossy());
        let path = folder.join(format!("{label}-{}.bin", self.fingerprint(key)?));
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
        let _lock = lock.map_err(|error| {
            let damage = path.exists().then(|| format!("{} is damaged, and whisperq ", path.display()));
            let problem = format!("{}cannot write to {}", damage.unwrap_or_default(), folder.display());
            anyhow!("{problem}; set model.cache_dir to a writable folder: {error}")
        })?;
        match intact() {
            Ok(file) => return Ok(file),
            Err(error) if path.exists() => {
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
    fn fingerprint(&self, key: &[u8]) -> Result<String> {
        let mut hash = Sha256::new_with_prefix(key);
        for path in &self.weights {
            let path = path.canonicalize()?;
            let metadata = path.metadata()?;
            // The hub's cache names a file by its content, and may be moved or copied into an image.
            if is_blob(&path) {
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
        self.weights.iter().try_for_each(|path| check_blob(path))?;
        let maps = self.weights.iter().map(|path| map(path)).collect::<Result<Vec<_>>>()?;
        let mut tensors = HashMap::new();
        for (map, path) in maps.iter().zip(&self.weights) {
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

/// The file is read, not mapped, so that it does not count as this process's memory.
fn checksum(path: &Path) -> std::io::Result<String> {
    let mut file = BufReader::with_capacity(256 << 10, File::open(path)?);
    let mut sum = crc32fast::Hasher::new();
    while let bytes @ [_, ..] = file.fill_buf()? {
        sum.update(bytes);
        let count = bytes.len();
        file.consume(count);
    }
    Ok(format!("{:08x}", sum.finalize()))
}

/// Fails unless the tensor is there and has this shape, apart from dimensions of 1.
pub fn find_tensor<'a>(tensors: &'a Tensors, name: &str, expected: &[usize]) -> Result<&'a TensorView<'a>> {
    let tensor = tensors.get(name).with_context(|| format!("the tensor {name} is missing"))?;
    let sizes = |shape: &[usize]| -> Vec<usize> { shape.iter().copied().filter(|size| *size != 1).collect() };
    let shape = tensor.shape();
    ensure!(
        sizes(shape) == sizes(expected),
        "the tensor {name}: its shape is {shape:?}, but config.json implies {expected:?}"
    );
    Ok(tensor)
}

pub fn to_f32(kind: Dtype, bytes: &[u8]) -> Result<Vec<f32>> {
    Ok(match kind {
        Dtype::F32 => bytemuck::pod_collect_to_vec(bytes),
        Dtype::F16 => bytemuck::pod_collect_to_vec::<_, f16>(bytes).to_f32_vec(),
        Dtype::BF16 => bytemuck::pod_collect_to_vec::<_, bf16>(bytes).to_f32_vec(),
        other => bail!("its type is {other:?}, not f32, f16 or bf16"),
    })
}

/// Writes f32 if `kind` is f32, and otherwise f16.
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
