//! How the priorities share one limit: the queue's places, its bytes, or the temporary folder.

use std::time::{Duration, Instant};

use whisperq_protocol::Priority;

/// Room is kept for low priority for this long after it has asked. Refused callers come back sooner.
const KEPT_FOR: Duration = Duration::from_secs(30);

/// Low priority may fill three quarters. While it asks for room, the others leave it a sixth, so that a flood of them
/// does not keep it from its share of the engine.
pub struct Quota {
    limit: usize,
    /// The most that a request of low priority has lately needed, and when one last asked.
    low_need: usize,
    low_asked: Option<Instant>,
}

/// What the other requests hold.
#[derive(Clone, Copy, Default)]
pub struct Held {
    pub all: usize,
    pub low: usize,
    /// The part of `all` that live streams hold. No room for low priority is kept in it.
    pub live: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Excess {
    /// What would be held with the request, and the most that may be.
    pub wanted: usize,
    pub allowed: usize,
    /// The setting's value.
    pub limit: usize,
    pub part: Part,
}

/// The part of a limit that a request does not fit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Whole,
    /// What low priority may fill.
    Low,
    /// What is left beside the room for low priority.
    Rest,
}

impl Held {
    pub fn with(self, priority: Priority, amount: usize) -> Self {
        let low = if priority == Priority::Low { self.low + amount } else { self.low };
        Self { all: self.all + amount, low, ..self }
    }

    pub fn without(self, priority: Priority, amount: usize) -> Self {
        let low = if priority == Priority::Low { self.low - amount } else { self.low };
        Self { all: self.all - amount, low, ..self }
    }
}

impl Quota {
    pub fn new(limit: usize) -> Self {
        Self { limit, low_need: 0, low_asked: None }
    }

    /// A lone request is never refused.
    pub fn check(&self, now: Instant, priority: Priority, held: Held, need: usize) -> Result<(), Excess> {
        self.check_whole(held, need)?;
        if priority == Priority::Low {
            self.fit(held.low, need, (self.limit - self.limit.div_ceil(4)).max(1), Part::Low)
        } else {
            self.fit(held.all, need, self.limit - self.kept(now, held).saturating_sub(held.low), Part::Rest)
        }
    }

    /// For a live stream, which goes before every priority.
    pub fn check_whole(&self, held: Held, need: usize) -> Result<(), Excess> {
        self.fit(held.all, need, self.limit, Part::Whole)
    }

    /// Like `check`, for a request that will hold the room or be refused.
    pub fn admit(&mut self, now: Instant, priority: Priority, held: Held, need: usize) -> Result<(), Excess> {
        if priority == Priority::Low {
            let earlier = if self.is_low_asking(now) { self.low_need - self.low_need / 16 } else { 0 };
            self.low_need = need.max(earlier);
            self.low_asked = Some(now);
        }
        self.check(now, priority, held, need)
    }

    fn fit(&self, held: usize, need: usize, allowed: usize, part: Part) -> Result<(), Excess> {
        let wanted = held.saturating_add(need);
        if held > 0 && wanted > allowed {
            Err(Excess { wanted, allowed, limit: self.limit, part })
        } else {
            Ok(())
        }
    }

    fn is_low_asking(&self, now: Instant) -> bool {
        self.low_asked.is_some_and(|asked| now < asked + KEPT_FOR)
    }

    /// The room kept for low priority: enough for two of its requests, so that one waits while the other runs.
    fn kept(&self, now: Instant, held: Held) -> usize {
        let room = self.limit.saturating_sub(held.live);
        let kept = room.div_ceil(6).max(self.low_need.saturating_mul(2)).min(room / 2);
        if self.is_low_asking(now) { kept } else { 0 }
    }
}

impl Excess {
    /// The cause for a refusal's message. `unit` is what the setting counts.
    pub fn describe(&self, setting: &str, unit: &str) -> String {
        let Self { wanted, allowed, limit, part } = self;
        match part {
            Part::Whole => format!("there would be {wanted} {unit} and {setting} is {limit}"),
            Part::Low => format!(
                "there would be {wanted} {unit} of low priority, which may have {allowed}: three quarters of {setting}, {limit}"
            ),
            Part::Rest => format!(
                "there would be {wanted} {unit} and {setting} is {limit}, of which {} are kept for low priority",
                limit - allowed
            ),
        }
    }
}
