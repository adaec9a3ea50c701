//! A limit on work in progress that several holders share.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// A holder that shares may have this many slots for each that is free. So one has three quarters, and two have six sevenths.
const HELD_PER_FREE: usize = 3;

pub struct Slots {
    total: usize,
    state: Mutex<State>,
    freed: Notify,
}

#[derive(Default)]
struct State {
    used: usize,
    held: HashMap<String, usize>,
}

#[derive(Clone, Copy, Default)]
pub struct Claim {
    /// The holder's own limit.
    pub limit: Option<usize>,
    /// It must leave room for others.
    pub shares: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Full {
    OwnLimit,
    Share,
    Total,
}

pub struct Slot {
    slots: Arc<Slots>,
    holder: String,
}

impl State {
    fn held_by(&self, holder: &str) -> usize {
        self.held.get(holder).copied().unwrap_or(0)
    }
}

impl Slots {
    pub fn new(total: usize) -> Arc<Self> {
        Arc::new(Self { total, state: Mutex::default(), freed: Notify::new() })
    }

    pub fn try_take(self: &Arc<Self>, holder: &str, claim: Claim) -> Result<Slot, Full> {
        let mut state = self.state.lock();
        let held = state.held_by(holder);
        let free = self.total - state.used;
        if claim.limit.is_some_and(|limit| held >= limit) {
            return Err(Full::OwnLimit);
        } else if free == 0 {
            return Err(Full::Total);
        } else if claim.shares && held > HELD_PER_FREE * (free - 1) {
            return Err(Full::Share);
        }
        state.used += 1;
        state.held.insert(holder.into(), held + 1);
        Ok(Slot { slots: self.clone(), holder: holder.into() })
    }

    /// Waits until the time that `until` gives for what is full.
    pub async fn take(
        self: &Arc<Self>,
        holder: &str,
        claim: Claim,
        until: impl Fn(Full) -> tokio::time::Instant,
    ) -> Result<Slot, Full> {
        loop {
            let freed = pin!(self.freed.notified());
            match self.try_take(holder, claim) {
                Err(full) if tokio::time::Instant::now() < until(full) => {
                    drop(tokio::time::timeout_at(until(full), freed).await)
                }
                outcome => return outcome,
            }
        }
    }

    pub fn held_by(&self, holder: &str) -> usize {
        self.state.lock().held_by(holder)
    }

    /// Whether the holder has several slots, and at least half as many as any other.
    pub fn floods(&self, holder: &str) -> bool {
        let state = self.state.lock();
        let held = state.held_by(holder);
        held > 1 && state.held.values().all(|other| *other <= 2 * held)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.slots.state.lock();
        state.used -= 1;
        match state.held.get_mut(&self.holder) {
            Some(held @ 2..) => *held -= 1,
            _ => drop(state.held.remove(&self.holder)),
        }
        self.slots.freed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floods_leave_room_for_a_newcomer_and_all_of_it_comes_back() {
        let sharing = Claim { limit: None, shares: true };
        for total in 2..300 {
            let slots = Slots::new(total);
            let flood =
                |holder, claim| Vec::from_iter(std::iter::from_fn(|| slots.try_take(holder, claim).ok()));
            let first = flood("a", sharing);
            assert!(
                first.len() >= total * 3 / 4 && first.len() < total && slots.floods("a") == (first.len() > 1)
            );
            let light = slots.try_take("b", sharing).unwrap();
            assert!(!slots.floods("b"));
            drop((first, light));
            assert_eq!(flood("a", Claim { limit: Some(1), ..sharing }).len(), 1);
            assert_eq!(flood("a", Claim::default()).len(), total);
            assert!(slots.state.lock().held.is_empty());
        }
    }
}
