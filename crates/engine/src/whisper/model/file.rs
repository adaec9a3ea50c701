//! Reads a whisper.cpp `.bin` file, and checks all of its layout first: whisper.cpp aborts on some
//! damaged files and gives wrong text with others.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::layout::{Dims, FFT_BINS, POSITIONS, Storage};
use crate::checkpoint::foreign;
use crate::ggml::Type;
use crate::ops::tensor::{Location, TensorFile, map};

pub const MAGIC: usize = 0x6767_6d6c;
/// The header's type field also carries the quantisation format's version, in thousands.
const QUANTISATION_VERSION: usize = 2;

/// What comes before the tensors.
pub struct Header {
    pub dims: Dims,
    pub mel_filters: Vec<f32>,
    pub tokens: Vec<Vec<u8>>,
}

pub fn open(path: &Path) -> Result<(Header, TensorFile)> {
    read(path).with_context(|| format!("the model file {} cannot be used", path.display()))
}

fn read(path: &Path) -> Result<(Header, TensorFile)> {
    let map = map(path)?;
    let mut input = Cursor { bytes: &map, at: 0 };
    if map.starts_with(b"GGUF") {
        bail!("it is a GGUF file, and whisper.cpp models are ggml .bin files");
    }
    if let Some(remedy) = foreign::remedy_for_file(&map) {
        bail!(remedy);
    }
    ensure!(
        input.number()? == MAGIC,
        "it is not a whisper.cpp model; for safetensors, name the checkpoint's folder"
    );
    let (dims, matrix_type) = read_header(&mut input)?;
    ensure!(input.numbers()? == [dims.mels, FFT_BINS], "its mel filters do not match its header");
    let mel_filters = bytemuck::pod_collect_to_vec(input.take(dims.mels * FFT_BINS * 4)?);
    let count = input.number()?;
    ensure!(count <= dims.vocab, "it has more tokens than its header says");
    let tokens = (0..count).map(|_| input.number().and_then(|size| Ok(input.take(size)?.to_vec())));
    let tokens = tokens.collect::<Result<_>>()?;
    let locations = read_tensors(&mut input, &dims, matrix_type)?;
    Ok((Header { dims, mel_filters, tokens }, TensorFile { path: path.to_owned(), locations, map }))
}

fn read_header(input: &mut Cursor) -> Result<(Dims, Type)> {
    let [vocab, positions, width, heads, encoder_layers] = input.numbers()?;
    let [context, text_width, text_heads, decoder_layers, mels, format] = input.numbers()?;
    let dims = Dims { vocab, mels, width, heads, encoder_layers, decoder_layers, context };
    dims.check()?;
    ensure!(
        (positions, text_width, text_heads) == (POSITIONS, width, heads),
        "its header is not a Whisper model's"
    );
    let kind =
        Type::of_file(format % 1000).with_context(|| format!("its weight format, {format}, is unknown"))?;
    ensure!(
        !kind.is_quantised() || format / 1000 == QUANTISATION_VERSION,
        "it was quantised in a format that whisper.cpp no longer reads; quantise it again"
    );
    Ok((dims, kind))
}

fn read_tensors(input: &mut Cursor, dims: &Dims, matrix_type: Type) -> Result<HashMap<String, Location>> {
    let mut missing: HashMap<_, _> =
        dims.tensors().into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect();
    let mut found = HashMap::new();
    while input.at < input.bytes.len() {
        let [rank, name_size, type_id] = input.numbers()?;
        ensure!(rank <= 4 && name_size <= 256, "it is damaged at byte {}", input.at);
        let mut shape = (0..rank).map(|_| input.number()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let name = String::from_utf8_lossy(input.take(name_size)?).into_owned();
        let expected =
            missing.remove(&name).with_context(|| format!("it has an unexpected tensor, {name:?}"))?;
        ensure!(shape == expected.shape, "{name} has the shape {shape:?}, not {:?}", expected.shape);
        let kind = match expected.storage {
            Storage::Matrix => matrix_type,
            Storage::Convolution if matrix_type != Type::F32 => Type::F16,
            _ => Type::F32,
        };
        ensure!(type_id == kind.id(), "{name} is not of the type that the header says");
        let rows = if name.ends_with(".bias") || rank == 1 { 1 } else { shape[0] };
        let columns = shape.iter().product::<usize>() / rows;
        let row_size =
            kind.row_size(columns).with_context(|| format!("{name} is too narrow for its type"))?;
        let start = input.at;
        input.take(rows * row_size)?;
        found.insert(name, Location { kind, rows, columns, bytes: start..input.at });
    }
    match missing.keys().min() {
        Some(name) => bail!("it is cut off: {name} is missing; download it again"),
        None => Ok(found),
    }
}

struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Cursor<'a> {
    fn take(&mut self, size: usize) -> Result<&'a [u8]> {
        let Some(taken) = self.bytes[self.at..].get(..size) else {
            bail!("it is cut off after {} bytes; download it again", self.bytes.len());
        };
        self.at += size;
        Ok(taken)
    }

    fn number(&mut self) -> Result<usize> {
        Ok(u32::from_le_bytes(self.take(4)?.try_into()?) as usize)
    }

    fn numbers<const N: usize>(&mut self) -> Result<[usize; N]> {
        let mut numbers = [0; N];
        for number in &mut numbers {
            *number = self.number()?;
        }
        Ok(numbers)
    }
}
