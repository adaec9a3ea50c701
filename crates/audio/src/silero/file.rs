//! Silero's weights, from either of the two files in which they are published.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use half::f16;
use safetensors::{Dtype, SafeTensors};

/// The start of each tensor's name in whisper.cpp's file, and in the makers'.
const GGML_NAMES: [(&str, &str); 7] = [
    ("_model.encoder.0.reparam_conv", "conv1"),
    ("_model.encoder.1.reparam_conv", "conv2"),
    ("_model.encoder.2.reparam_conv", "conv3"),
    ("_model.encoder.3.reparam_conv", "conv4"),
    ("_model.decoder.rnn", "lstm_cell"),
    ("_model.decoder.decoder.2", "final_conv"),
    ("_model.stft.forward_basis_buffer", "stft_conv.weight"),
];
/// After the model's name: its version and its sizes.
const GGML_HEADER_BYTES: usize = 22 * 4;

/// The tensors, by the makers' names.
pub struct Tensors(HashMap<String, Vec<f32>>);

impl Tensors {
    pub fn get(&self, name: &str, count: usize) -> Result<&[f32]> {
        let missing = || format!("it has no {name}, so it is not Silero VAD for 16 kHz");
        let values = self.0.get(name).with_context(missing)?;
        ensure!(
            values.len() == count && values.iter().all(|value| value.is_finite()),
            "its {name} is damaged"
        );
        Ok(values)
    }
}

pub fn tensors(file: &[u8]) -> Result<Tensors> {
    if let Some(rest) = file.strip_prefix(b"lmgg") {
        return ggml(rest).context("it is cut off, or it is not whisper.cpp's file of Silero VAD");
    }
    let file =
        SafeTensors::deserialize(file).ok().context("it is neither safetensors nor whisper.cpp's ggml")?;
    let floats = file.iter().filter(|(_, tensor)| tensor.dtype() == Dtype::F32);
    Ok(Tensors(
        floats.map(|(name, tensor)| (name.to_owned(), bytemuck::pod_collect_to_vec(tensor.data()))).collect(),
    ))
}

fn ggml(mut rest: &[u8]) -> Option<Tensors> {
    let number = |rest: &mut &[u8]| Some(u32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?) as usize);
    let name_bytes = number(&mut rest)?;
    rest.split_off(..name_bytes + GGML_HEADER_BYTES)?;
    let mut tensors = HashMap::new();
    while !rest.is_empty() {
        let rank = number(&mut rest)?;
        let name_bytes = number(&mut rest)?;
        let is_half = number(&mut rest)? == 1;
        let bytes = (0..rank)
            .try_fold(if is_half { 2usize } else { 4 }, |bytes, _| bytes.checked_mul(number(&mut rest)?))?;
        let name = str::from_utf8(rest.split_off(..name_bytes)?).ok()?;
        let data = rest.split_off(..bytes)?;
        let name = GGML_NAMES
            .iter()
            .find_map(|(theirs, ours)| Some(format!("{ours}{}", name.strip_prefix(theirs)?)))?;
        let halves = || bytemuck::pod_collect_to_vec::<_, f16>(data).into_iter().map(f32::from).collect();
        tensors.insert(name, if is_half { halves() } else { bytemuck::pod_collect_to_vec(data) });
    }
    Some(Tensors(tensors))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::silero::tests::makers_file;
    use crate::silero::{Detector, Silero};

    fn as_ggml(Tensors(tensors): Tensors) -> Vec<u8> {
        let mut file = [&b"lmgg\x0a\0\0\0silero-16k"[..], &[0; GGML_HEADER_BYTES]].concat();
        for (name, values) in tensors {
            let rename =
                |(theirs, ours): &(&str, &str)| Some(format!("{theirs}{}", name.strip_prefix(ours)?));
            let is_half = name.ends_with(".weight");
            let name = GGML_NAMES.iter().find_map(rename).unwrap();
            file.extend(
                [1, name.len(), is_half.into(), values.len()]
                    .iter()
                    .flat_map(|number| (*number as u32).to_le_bytes()),
            );
            file.extend(name.bytes());
            for value in values {
                if is_half {
                    file.extend(f16::from_f32(value).to_le_bytes())
                } else {
                    file.extend(value.to_le_bytes())
                }
            }
        }
        file
    }

    #[test]
    fn both_files_give_the_probabilities_of_the_makers_model() {
        let speech = crate::samples(&include_bytes!("../../../../tests/fixtures/weather.wav")[..]).unwrap();
        for file in [makers_file(), as_ggml(tensors(&makers_file()).unwrap())] {
            let mut detector = Detector::new(Silero::read(&file).unwrap().into());
            let found: Vec<f32> =
                speech[500..].chunks(333).flat_map(|samples| detector.push(samples)).collect();
            // From the package's silero_vad.onnx. The samples begin loud, so they are not raised.
            for (frame, expected) in
                [(0, 0.931), (2, 0.982), (33, 0.974), (34, 0.906), (77, 0.678), (78, 0.062)]
            {
                assert!((found[frame] - expected).abs() < 0.01, "{frame}: {}", found[frame]);
            }
        }
    }

    #[test]
    fn no_damage_panics_the_reader() {
        let file = as_ggml(tensors(&makers_file()).unwrap());
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut file = file.clone();
            file[random.usize(..170)] = random.u8(..);
            file.truncate(random.usize(..file.len()));
            assert!(Silero::read(&file).is_err(), "seed {seed}");
        }
    }
}
