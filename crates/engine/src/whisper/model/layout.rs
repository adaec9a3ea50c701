//! A Whisper model's sizes, and the tensors that follow from them.

use anyhow::{Result, ensure};
use whisperq_protocol::SAMPLE_RATE;

/// Whisper's encoder always reads this many samples.
pub const WINDOW_SAMPLES: usize = 30 * SAMPLE_RATE;
/// Encoder positions in a window.
pub const POSITIONS: usize = 1500;
pub const SAMPLES_PER_POSITION: usize = WINDOW_SAMPLES / POSITIONS;
/// Frequency bins of a 400-sample frame.
pub const FFT_BINS: usize = 201;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dims {
    pub vocab: usize,
    pub mels: usize,
    pub width: usize,
    pub heads: usize,
    pub encoder_layers: usize,
    pub decoder_layers: usize,
    /// The most tokens in one window, prompt included.
    pub context: usize,
}

pub struct Expected {
    pub name: String,
    /// The same tensor's name in a Hugging Face checkpoint, without `model.`.
    pub checkpoint_name: String,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    pub storage: Storage,
}

/// The type that whisper.cpp insists on.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    F32,
    /// f16, or f32 in a file that is all f32.
    Convolution,
    /// The type in the file's header.
    Matrix,
}

impl Dims {
    pub fn head_width(&self) -> usize {
        self.width / self.heads
    }

    pub const LARGE_V3: Self = Self {
        vocab: 51_866,
        mels: 128,
        width: 1280,
        heads: 20,
        encoder_layers: 32,
        decoder_layers: 32,
        context: 448,
    };
    pub const TURBO: Self = Self { decoder_layers: 4, ..Self::LARGE_V3 };

    /// Whether the model has the layers of large-v3-turbo. A whisper.cpp file does not say which model it is.
    pub fn is_turbo(&self) -> bool {
        let layers = |dims: &Self| (dims.mels, dims.encoder_layers, dims.decoder_layers);
        layers(self) == layers(&Self::TURBO)
    }

    pub fn check(&self) -> Result<()> {
        let sane = (1..=1 << 20).contains(&self.vocab)
            && (1..=512).contains(&self.mels)
            && (1..=8192).contains(&self.width)
            && self.heads > 0
            && self.width.is_multiple_of(self.heads)
            && (1..=128).contains(&self.encoder_layers)
            && (1..=128).contains(&self.decoder_layers)
            && (16..=4096).contains(&self.context);
        ensure!(sane, "its sizes are not those of a Whisper model: {self:?}");
        Ok(())
    }

    pub fn tensors(&self) -> Vec<Expected> {
        use Storage::*;
        let d = self.width;
        let mut all = Vec::new();
        let mut add = |ours: &str, theirs: &str, shape: &[usize], storage| {
            all.push(Expected {
                name: ours.into(),
                checkpoint_name: theirs.into(),
                shape: shape.into(),
                storage,
            });
        };
        add("encoder.positional_embedding", "encoder.embed_positions.weight", &[POSITIONS, d], F32);
        add("decoder.positional_embedding", "decoder.embed_positions.weight", &[self.context, d], F32);
        add("decoder.token_embedding.weight", "decoder.embed_tokens.weight", &[self.vocab, d], Matrix);

        let mut layer = |ours: &str, theirs: &str, shape: &[usize]| {
            let storage = [F32, Matrix, Convolution][shape.len() - 1];
            add(&format!("{ours}.weight"), &format!("{theirs}.weight"), shape, storage);
            if !ours.ends_with(".key") {
                let shape = if storage == Convolution { &[shape[0], 1] } else { &shape[..1] };
                add(&format!("{ours}.bias"), &format!("{theirs}.bias"), shape, F32);
            }
        };
        layer("encoder.conv1", "encoder.conv1", &[d, self.mels, 3]);
        layer("encoder.conv2", "encoder.conv2", &[d, d, 3]);
        layer("encoder.ln_post", "encoder.layer_norm", &[d]);
        layer("decoder.ln", "decoder.layer_norm", &[d]);

        let attentions = [("attn", "self_attn"), ("cross_attn", "encoder_attn")];
        let stacks = [
            ("encoder", self.encoder_layers, &attentions[..1]),
            ("decoder", self.decoder_layers, &attentions),
        ];
        for (stack, layers, attentions) in stacks {
            for index in 0..layers {
                let mut part = |ours: &str, theirs: &str, shape: &[usize]| {
                    let ours = format!("{stack}.blocks.{index}.{ours}");
                    layer(&ours, &format!("{stack}.layers.{index}.{theirs}"), shape);
                };
                for (ours, theirs) in attentions {
                    part(&format!("{ours}_ln"), &format!("{theirs}_layer_norm"), &[d]);
                    for (role, letter) in [("query", "q"), ("key", "k"), ("value", "v"), ("out", "out")] {
                        part(&format!("{ours}.{role}"), &format!("{theirs}.{letter}_proj"), &[d, d]);
                    }
                }
                part("mlp_ln", "final_layer_norm", &[d]);
                part("mlp.0", "fc1", &[4 * d, d]);
                part("mlp.2", "fc2", &[d, 4 * d]);
            }
        }
        all
    }
}
