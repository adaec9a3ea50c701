//! Small checkpoints in the shapes of the real ones.
//!
//! Their weights are faint noise, under position embeddings that script the output: the last
//! language at the start token, `WORD` after the opening, and then the end.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

pub const WORD: &str = "w1000";

/// Other runtimes' weights: the file, how it starts, and part of what a user is told.
pub const FOREIGN: [(&str, &[u8], &str); 2] = [
    ("pytorch_model.bin", b"PK\x03\x04\0\0\x08\x08", "from_pretrained"),
    ("model.bin", b"\x06\0\0\0\x0c\0WhisperSpec\0", "converted from"),
];

#[derive(Clone, Copy)]
pub struct Shape {
    pub languages: usize,
    pub multilingual: bool,
    pub mels: usize,
    pub width: usize,
    pub layers: [usize; 2],
    pub dtype: Dtype,
    pub shards: usize,
}

pub const BASE: Shape = Shape {
    languages: 99,
    multilingual: true,
    mels: 80,
    width: 128,
    layers: [1, 1],
    dtype: Dtype::F16,
    shards: 1,
};

pub fn write(folder: &Path, shape: Shape) {
    let save =
        |name: &str, value: serde_json::Value| std::fs::write(folder.join(name), value.to_string()).unwrap();
    let end = 50_256 + usize::from(shape.multilingual);
    let translate = end + 2 + shape.languages;
    let vocab = translate + 6 + 1501;
    let controls = ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]
        .into_iter()
        .zip(translate..);
    let added = controls
        .chain([("endoftext", end), ("startoftranscript", end + 1)])
        .map(|(name, id)| json!({"id": id, "content": format!("<|{name}|>")}));
    let text: BTreeMap<String, usize> =
        (0..end).map(|id| (if id == 220 { "Ġ".into() } else { format!("Ġw{id}") }, id)).collect();
    save("tokenizer.json", json!({"model": {"vocab": text}, "added_tokens": added.collect::<Vec<_>>()}));
    let d = shape.width;
    save(
        "config.json",
        json!({
            "vocab_size": vocab, "num_mel_bins": shape.mels, "d_model": d,
            "encoder_layers": shape.layers[0], "decoder_layers": shape.layers[1],
            "encoder_attention_heads": 2, "decoder_attention_heads": 2,
            "max_source_positions": 1500, "max_target_positions": 448,
        }),
    );

    let mut random = fastrand::Rng::with_seed(1);
    let mut tensors = BTreeMap::<String, (Vec<usize>, Vec<f32>)>::new();
    for (name, sizes) in layout(shape, vocab) {
        let level = if sizes.len() == 1 && name.ends_with("norm.weight") { 1.0 } else { 0.0 };
        let values = (0..sizes.iter().product()).map(|_| level + (random.f32() - 0.5) / 50.0).collect();
        tensors.insert(format!("model.{name}"), (sizes, values));
    }
    let opening = if shape.multilingual { 3 } else { 1 };
    for (position, token) in [(0, translate - 1), (opening, 1000), (opening + 1, end)] {
        tensors.get_mut("model.decoder.embed_positions.weight").unwrap().1[position * d + position] = 30.0;
        tensors.get_mut("model.decoder.embed_tokens.weight").unwrap().1[token * d + position] = 3.0;
    }

    let encode = |values: &[f32]| -> Vec<u8> {
        match shape.dtype {
            Dtype::F16 => values.iter().flat_map(|value| half::f16::from_f32(*value).to_le_bytes()).collect(),
            Dtype::BF16 => {
                values.iter().flat_map(|value| half::bf16::from_f32(*value).to_le_bytes()).collect()
            }
            _ => bytemuck::cast_slice(values).to_vec(),
        }
    };
    let encoded: Vec<_> =
        tensors.iter().map(|(name, (sizes, values))| (name, sizes, encode(values))).collect();
    let mut index = BTreeMap::new();
    for (number, part) in encoded.chunks(encoded.len().div_ceil(shape.shards)).enumerate() {
        let file = if shape.shards == 1 {
            "model.safetensors".into()
        } else {
            format!("model-{number}.safetensors")
        };
        let views = part
            .iter()
            .map(|(name, sizes, bytes)| (name, TensorView::new(shape.dtype, sizes.to_vec(), bytes).unwrap()));
        std::fs::write(folder.join(&file), safetensors::serialize(views, None).unwrap()).unwrap();
        index.extend(part.iter().map(|(name, ..)| (name, file.clone())));
    }
    if shape.shards > 1 {
        save("model.safetensors.index.json", json!({"weight_map": index}));
    }
}

fn layout(shape: Shape, vocab: usize) -> Vec<(String, Vec<usize>)> {
    let d = shape.width;
    let mut layers = vec![
        ("encoder.conv1".to_owned(), vec![d, shape.mels, 3]),
        ("encoder.conv2".to_owned(), vec![d, d, 3]),
    ];
    for (stack, count, attentions) in [
        ("encoder", shape.layers[0], &["self_attn"][..]),
        ("decoder", shape.layers[1], &["self_attn", "encoder_attn"]),
    ] {
        layers.push((format!("{stack}.layer_norm"), vec![d]));
        for layer in (0..count).map(|index| format!("{stack}.layers.{index}")) {
            for attention in attentions {
                layers.extend(
                    ["q", "k", "v", "out"]
                        .map(|part| (format!("{layer}.{attention}.{part}_proj"), vec![d, d])),
                );
                layers.push((format!("{layer}.{attention}_layer_norm"), vec![d]));
            }
            layers.extend(
                [("fc1", vec![4 * d, d]), ("fc2", vec![d, 4 * d]), ("final_layer_norm", vec![d])]
                    .map(|(name, sizes)| (format!("{layer}.{name}"), sizes)),
            );
        }
    }
    let tables = [
        ("encoder.embed_positions", 1500),
        ("decoder.embed_positions", 448),
        ("decoder.embed_tokens", vocab),
    ];
    let tables = tables.map(|(name, rows)| (format!("{name}.weight"), vec![rows, d]));
    let parameters = layers.into_iter().flat_map(|(name, sizes)| {
        [(format!("{name}.bias"), vec![sizes[0]]), (format!("{name}.weight"), sizes)]
    });
    parameters.filter(|(name, _)| !name.ends_with("k_proj.bias")).chain(tables).collect()
}
