//! What the parts of a Realtime connection share: faults, limits and ids.

use whisperq_protocol::{Error, names};

use crate::gateway::common::Failure;

pub enum Fault {
    /// The event is refused, and the connection goes on.
    Refused(Failure),
    /// The pool cannot go on.
    Fatal(Failure),
    CallerClosed,
    /// The connection ended without a close frame.
    CallerLeft,
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self::Refused(failure)
    }
}

pub fn check_size(what: &str, size: usize, limit: usize) -> Result<(), Failure> {
    let too_large = || Error::too_large(format!("{what} has {size} bytes and the limit is {limit}")).into();
    (size <= limit).then_some(()).ok_or_else(too_large)
}

pub fn new_id(kind: &str) -> String {
    format!("{kind}_{}", &names::new_id().replace('-', "")[..24])
}
