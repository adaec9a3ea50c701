//! Known speakers' audio that does not fit a message goes through the Object Store.

use tokio::io::AsyncReadExt;
use whisperq_protocol::request::{Audio, Object, Pcm};

use crate::objects::Upload;
use crate::{Client, Error, Options};

/// In base64, as an opening has them, references within this share of a message leave a fifth of it.
const INLINE_SHARE: f64 = 0.6;

impl Client {
    /// Uploads the largest references, and names their objects in `options`, until the others fit.
    pub(crate) async fn upload_references(&self, options: &mut Options) -> Result<Vec<Upload>, Error> {
        let size = |audio: &Audio| match audio {
            Audio::File(bytes) | Audio::Pcm(Pcm { bytes, .. }) => bytes.len(),
            Audio::Object(_) => 0,
        };
        let mut audios: Vec<&mut Audio> =
            options.known_speakers.iter_mut().flatten().map(|known| &mut known.audio).collect();
        audios.sort_by_key(|audio| size(audio));
        let room = (self.jetstream.max_message() as f64 * INLINE_SHARE) as usize;
        let mut inline = 0;
        let mut uploads = Vec::new();
        for audio in audios {
            inline += size(audio);
            let (header, bytes) = match &*audio {
                Audio::File(bytes) if inline > room => (Vec::new(), bytes),
                Audio::Pcm(pcm) if inline > room => {
                    (pcm.encoding.wav_header(pcm.rate, pcm.channels), &pcm.bytes)
                }
                _ => continue,
            };
            let upload =
                self.upload(header.as_slice().chain(&bytes[..]), "the known speakers' audio").await?;
            *audio = Audio::Object(Object { name: upload.name.clone(), delete_after: true });
            uploads.push(upload);
        }
        Ok(uploads)
    }
}
