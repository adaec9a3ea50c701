//! Weights in forms that are not read, and what to do about each.

use anyhow::Result;

const PYTORCH: &str = "its weights are a PyTorch pickle, such as pytorch_model.bin, which only Python can read; \
    load it with Transformers' WhisperForConditionalGeneration.from_pretrained, save it and its tokenizer to a \
    folder with save_pretrained, and name that folder";
const CTRANSLATE2: &str = "it is a CTranslate2 (faster-whisper) model; name the checkpoint that it was converted \
    from, such as openai/whisper-large-v3-turbo";
const NEMO: &str = "it is a NeMo archive; convert it with Transformers' script for Parakeet, convert_nemo_to_hf.py, \
    and name the folder that it writes";
const UNKNOWN: &str = "it has no model.safetensors; save it with save_pretrained(safe_serialization=True), with any adapter merged in, \
    or convert a .nemo archive with Transformers' convert_nemo_to_hf.py";

/// Advice for a folder or a repository without safetensors. `has` looks for a file in it, and `nemo` is the name that
/// a NeMo archive would have there.
pub fn remedy_for_checkpoint(nemo: &str, has: impl Fn(&str) -> Result<bool>) -> Result<&'static str> {
    let known = [
        ("pytorch_model.bin", PYTORCH),
        ("pytorch_model.bin.index.json", PYTORCH),
        ("model.bin", CTRANSLATE2),
        (nemo, NEMO),
    ];
    for (name, remedy) in known {
        if has(name)? {
            return Ok(remedy);
        }
    }
    Ok(UNKNOWN)
}

pub fn remedy_for_file(bytes: &[u8]) -> Option<&'static str> {
    // PyTorch writes a zip file, and once wrote a bare pickle. CTranslate2 names the kind of model
    // after a version and a length. NeMo writes a tar file.
    if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\x80\x02") {
        Some(PYTORCH)
    } else if bytes.get(257..262) == Some(b"ustar") {
        Some(NEMO)
    } else {
        bytes.get(6..)?.starts_with(b"WhisperSpec").then_some(CTRANSLATE2)
    }
}
