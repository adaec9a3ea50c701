//! A model of random weights in the shape of version 3, to check and time a device without downloading it.

use std::collections::HashMap;
use std::io::{BufWriter, Write};

use anyhow::Result;

use super::checkpoint::Config;
use super::layout::{self, Entry};
use super::vocab::Vocab;
use super::{Model, file};
use crate::checkpoint::conversion::write_values;

/// The weights repeat after this many values. The period is prime, so no two rows are alike.
const PERIOD: usize = 1_000_003;

impl Model {
    /// The model has at most `layers` layers, and writes a token for every two frames, as for fast speech. Its file is
    /// in the temporary folder, and has no name once it is mapped.
    pub fn generated(layers: usize) -> Result<Self> {
        let config: Config = serde_json::from_value(serde_json::json!({
            "vocab_size": 8193, "blank_token_id": 8192, "decoder_hidden_size": 640, "num_decoder_layers": 2,
            "durations": [2, 2, 2, 2, 2], "max_symbols_per_step": 10, "hidden_act": "relu",
            "encoder_config": {
                "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8,
                "num_hidden_layers": layers.min(24), "num_mel_bins": 128, "conv_kernel_size": 9,
                "scale_input": false, "hidden_act": "silu", "subsampling_conv_channels": 256,
                "subsampling_conv_kernel_size": 3, "subsampling_conv_stride": 2, "subsampling_factor": 8,
            },
        }))?;
        let mut random = fastrand::Rng::with_seed(0);
        let noise: Vec<f32> = (0..PERIOD).map(|_| random.f32() - 0.5).collect();
        let file = tempfile::NamedTempFile::new()?;
        let mut out = BufWriter::new(file.as_file());
        for Entry { name, kind, rows, columns, .. } in layout::entries(&config) {
            // Products keep the size of their inputs, and filters and norms are of size 1.
            let scale = if name.ends_with(".weight") { 3.0 / (columns as f32).sqrt() } else { 2.0 };
            let scale = if name.ends_with(".bias") { 0.1 } else { scale };
            // An LSTM's output is small, and must count in the joint network as much as the encoder's.
            let scale = if name == "decoder.decoder_projector.weight" { 30.0 * scale } else { scale };
            let values = noise.iter().cycle().skip(random.usize(..PERIOD)).take(rows * columns);
            write_values(&mut out, kind, &values.map(|value| value * scale).collect::<Vec<_>>())?;
        }
        out.flush()?;
        let ids: HashMap<_, _> =
            (0..config.vocab_size as u32).map(|token| (format!("▁{token}"), token)).collect();
        let vocab = Vocab::new(&ids, config.vocab_size)?;
        Self::new("generated", file::open(file.path(), &config)?, vocab, config)
    }
}
