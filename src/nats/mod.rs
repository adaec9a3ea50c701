//! The worker's side of NATS.
//!
//! There are three layers. `worker/` has the services, and `jobs/` the durable jobs. The files of this folder are what
//! both share: a `Bus` to talk on, an `Executor` to run calls, and a `Shutdown`.

mod bus;
mod call;
mod cancellable;
mod connection;
mod executor;
mod headers;
mod intake;
mod jobs;
mod message;
mod objects;
mod shutdown;
mod worker;

use bus::Bus;
pub use connection::Connection;
use executor::{Executor, Interrupted};
pub use jobs::admin;
pub use jobs::bucket::Bucket;
pub use jobs::storage::{bucket_config, ensure_consumer, ensure_stream};
pub use shutdown::Shutdown;
pub use worker::serve;
