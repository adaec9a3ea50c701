//! Reads layers out of a PyTorch archive. Its pickle is only parsed, and nothing in it runs.

use std::collections::HashMap;
use std::io::{Cursor, Read};

use anyhow::{Context, Result, anyhow};
use repugnant_pickle::{Value, evaluate, parse_ops};
use zip::ZipArchive;

use crate::ops::{Affine, Convolution, Taps};

const BATCH_NORM_EPSILON: f32 = 1e-5;

/// Tensors of f32 by name.
pub struct Archive(HashMap<String, Array>);

pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// Where a contiguous tensor lies.
struct Entry<'a> {
    name: &'a str,
    storage: &'a str,
    offset: usize,
    shape: Vec<usize>,
}

impl Archive {
    /// Shapes and types are trusted, so `file` must have been checked against its checksum.
    pub fn read(file: &[u8]) -> Result<Self> {
        let mut zip = ZipArchive::new(Cursor::new(file))?;
        let mut files = HashMap::new();
        for index in 0..zip.len() {
            let mut file = zip.by_index(index)?;
            let name =
                String::from_utf8_lossy(file.name_raw()).rsplit('/').next().unwrap_or_default().to_owned();
            file.read_to_end(files.entry(name).or_insert_with(Vec::new))?;
        }
        let pickle = files.get("data.pkl").context("the archive has no data.pkl")?;
        let (_, operations) = parse_ops::<()>(pickle).map_err(|_| anyhow!("data.pkl cannot be parsed"))?;
        let mut entries = Vec::new();
        evaluate(&operations, true)?.0.iter().for_each(|value| find_entries(value, &mut entries));
        let array = |Entry { name, storage, offset, shape }: Entry| {
            let range = 4 * offset..4 * (offset + shape.iter().product::<usize>());
            let bytes = files.get(storage).and_then(|bytes| bytes.get(range));
            let bytes = bytes.with_context(|| format!("{name} lies outside its storage"))?;
            Ok((name.to_owned(), Array { shape, values: bytemuck::pod_collect_to_vec(bytes) }))
        };
        entries.into_iter().map(array).collect::<Result<_>>().map(Self)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<&Array> {
        self.0.get(name).with_context(|| format!("the archive has no tensor {name}"))
    }

    /// `taps` has all but the size, which is the weights'. They are by output, channel, bin and time, as far as they have those.
    pub fn convolution(&self, name: &str, taps: Taps) -> Result<Convolution> {
        let Array { shape, values } = self.get(&format!("{name}.weight"))?;
        let channels = shape[1];
        let times = shape[2..].last().copied().unwrap_or(1);
        let bins = shape[2..].iter().product::<usize>() / times;
        let reorder = |row: &'_ [f32]| -> Vec<f32> {
            let weight =
                |at: usize| row[(at % channels * bins + at / channels % bins) * times + at / channels / bins];
            (0..row.len()).map(weight).collect()
        };
        let bias = self.0.get(&format!("{name}.bias"));
        Ok(Convolution {
            taps: Taps { size: [times, bins], ..taps },
            weights: values.chunks(channels * bins * times).flat_map(reorder).collect(),
            bias: bias.map_or_else(|| vec![0.0; shape[0]], |bias| bias.values.clone()),
        })
    }

    /// A convolution with the batch norm after it folded in.
    pub fn normalised_convolution(&self, name: &str, norm: &str, taps: Taps) -> Result<Convolution> {
        let mut layer = self.convolution(name, taps)?;
        let Affine { gain, bias } = self.batch_norm(norm)?;
        let inputs = layer.weights.len() / gain.len();
        for (output, row) in layer.weights.chunks_mut(inputs).enumerate() {
            row.iter_mut().for_each(|weight| *weight *= gain[output]);
            layer.bias[output] = layer.bias[output] * gain[output] + bias[output];
        }
        Ok(layer)
    }

    pub fn affine(&self, name: &str) -> Result<Affine> {
        let part = |part: &str| self.get(&format!("{name}.{part}")).map(|array| array.values.clone());
        Ok(Affine { gain: part("weight")?, bias: part("bias")? })
    }

    /// A batch norm need not have a gain and a bias of its own.
    pub fn batch_norm(&self, name: &str) -> Result<Affine> {
        let means = &self.get(&format!("{name}.running_mean"))?.values;
        let variances = &self.get(&format!("{name}.running_var"))?.values;
        let plain = |_| Affine { gain: vec![1.0; means.len()], bias: vec![0.0; means.len()] };
        let mut norm = self.affine(name).unwrap_or_else(plain);
        for channel in 0..means.len() {
            norm.gain[channel] /= (variances[channel] + BATCH_NORM_EPSILON).sqrt();
            norm.bias[channel] -= means[channel] * norm.gain[channel];
        }
        Ok(norm)
    }
}

/// Finds the pairs of a name and a tensor, at any depth.
fn find_entries<'a>(value: &Value<'a>, found: &mut Vec<Entry<'a>>) {
    match value {
        Value::Seq(_, items) | Value::Global(_, items) => match entry(items) {
            Some(entry) => found.push(entry),
            None => items.iter().for_each(|item| find_entries(item, found)),
        },
        Value::Build(object, _) => find_entries(object, found),
        _ => {}
    }
}

fn entry<'a>(pair: &[Value<'a>]) -> Option<Entry<'a>> {
    let [Value::String(name), Value::Global(_, call)] = pair else { return None };
    let [Value::Seq(_, arguments)] = &call[..] else { return None };
    let [Value::PersId(id), Value::Int(offset), Value::Seq(_, shape), ..] = &arguments[..] else {
        return None;
    };
    let Value::Seq(_, id) = &**id else { return None };
    let [_, _, Value::String(storage), ..] = id[..] else { return None };
    let size = |size: &Value| if let Value::Int(size) = size { usize::try_from(*size).ok() } else { None };
    Some(Entry {
        name,
        storage,
        offset: usize::try_from(*offset).ok()?,
        shape: shape.iter().map(size).collect::<Option<_>>()?,
    })
}
