//! Known speakers' audio that does not fit a message goes through the Object Store.

use whisperq_protocol::request::{Audio, Object};

use crate::objects::Upload;
use crate::{Client, Error, Options};

/// In base64, as an opening has them, references within this share of a message leave a fifth of it.
const INLINE_SHARE: f64 = 0.6;

impl Client {
    /// Uploads the largest references, and names their objects in `options`, until the others fit.
    pub(crate) async fn upload_references(&self, options: &mut Options) -> Result<Vec<Upload>, Error> {
        let size = |audio: &Audio| if let Audio::File(bytes) = audio { bytes.len() } else { 0 };
        let mut audios: Vec<&mut Audio> =
            options.known_speakers.iter_mut().flatten().map(|known| &mut known.audio).collect();
        audios.sort_by_key(|audio| size(audio));
        let room = (self.jetstream.max_message() as f64 * INLINE_SHARE) as usize;
        let mut inline = 0;
        let mut uploads = Vec::new();
        for audio in audios {
            inline += size(audio);
            if let (Audio::File(bytes), true) = (&*audio, inline > room) {
                let upload = self.upload(&bytes[..], "the known speakers' audio").await?;
                *audio = Audio::Object(Object { name: upload.name.clone(), delete_after: true });
                uploads.push(upload);
            }
        }
        Ok(uploads)
    }
}
