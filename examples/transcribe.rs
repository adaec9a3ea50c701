//! Transcribes files in this process, with no server:
//!
//! ```sh
//! cargo run --release --example transcribe samples/hello.ogg
//! ```

use futures_util::{StreamExt, stream};
use whisperq::{Options, Transcriber};

/// Files that are in flight together share batches.
const IN_FLIGHT: usize = 32;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), whisperq::Error> {
    let transcriber = Transcriber::load().await?;
    let options = Options::default();
    let transcribe = async |path: String| (transcriber.transcribe(&path, &options).await, path);
    let mut results = stream::iter(std::env::args().skip(1)).map(transcribe).buffered(IN_FLIGHT);
    while let Some((result, path)) = results.next().await {
        match result {
            Ok(reply) => println!("{path}: {}", reply.text),
            Err(error) => eprintln!("{path}: {error}"),
        }
    }
    Ok(())
}
