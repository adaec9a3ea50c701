//! Reads the description of a Parakeet TDT checkpoint, as Transformers saves it.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::vocab::Vocab;
use crate::checkpoint::folder::{config, token_ids};

pub struct Checkpoint {
    pub config: Config,
    pub vocab: Vocab,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    /// The number of tokens, with the blank.
    pub vocab_size: usize,
    pub blank_token_id: usize,
    pub decoder_hidden_size: usize,
    pub num_decoder_layers: usize,
    /// The numbers of frames that a step may advance by.
    pub durations: Vec<usize>,
    pub max_symbols_per_step: usize,
    hidden_act: String,
    #[serde(rename = "encoder_config")]
    pub encoder: Encoder,
    /// Not Transformers' field: a fine-tune may name its languages here.
    pub languages: Option<Vec<String>>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Encoder {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub num_hidden_layers: usize,
    pub num_mel_bins: usize,
    pub conv_kernel_size: usize,
    pub subsampling_conv_channels: usize,
    pub scale_input: bool,
    hidden_act: String,
    subsampling_conv_kernel_size: usize,
    subsampling_conv_stride: usize,
    subsampling_factor: usize,
}

impl Checkpoint {
    pub fn read(folder: &Path) -> Result<Self> {
        let config: Config = config(folder)?;
        config.check()?;
        let vocab = Vocab::new(&token_ids(folder)?, config.vocab_size)?;
        Ok(Self { config, vocab })
    }
}

impl Config {
    fn check(&self) -> Result<()> {
        let encoder = &self.encoder;
        let sizes = [
            ("vocab_size", self.vocab_size, 2..=1 << 18),
            ("decoder_hidden_size", self.decoder_hidden_size, 1..=8192),
            ("num_decoder_layers", self.num_decoder_layers, 1..=8),
            ("the number of durations", self.durations.len(), 1..=64),
            ("the longest duration", self.durations.iter().copied().max().unwrap_or(0), 0..=64),
            ("max_symbols_per_step", self.max_symbols_per_step, 1..=100),
            ("hidden_size", encoder.hidden_size, 2..=8192),
            ("intermediate_size", encoder.intermediate_size, 1..=32_768),
            ("num_attention_heads", encoder.num_attention_heads, 1..=128),
            ("num_hidden_layers", encoder.num_hidden_layers, 1..=128),
            ("num_mel_bins", encoder.num_mel_bins, 32..=256),
            ("conv_kernel_size", encoder.conv_kernel_size, 1..=63),
            ("subsampling_conv_channels", encoder.subsampling_conv_channels, 2..=1024),
            ("subsampling_conv_kernel_size", encoder.subsampling_conv_kernel_size, 3..=3),
            ("subsampling_conv_stride", encoder.subsampling_conv_stride, 2..=2),
            ("subsampling_factor", encoder.subsampling_factor, 8..=8),
        ];
        for (name, size, allowed) in sizes {
            ensure!(allowed.contains(&size), "{name} is {size}, and not in {allowed:?}");
        }
        ensure!(self.blank_token_id == self.vocab_size - 1, "the blank must be its last token");
        ensure!(encoder.conv_kernel_size % 2 == 1, "conv_kernel_size must be odd");
        ensure!(
            encoder.hidden_size.is_multiple_of(2 * encoder.num_attention_heads),
            "hidden_size must be an even multiple of num_attention_heads"
        );
        ensure!(
            self.hidden_act == "relu" && matches!(&*encoder.hidden_act, "silu" | "swish"),
            "hidden_act must be relu, and silu in the encoder"
        );
        Ok(())
    }

    /// The joint network's outputs: the tokens, and then the durations.
    pub fn logits(&self) -> usize {
        self.vocab_size + self.durations.len()
    }
}

impl Encoder {
    pub fn head_width(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }
}
