//! The share that an agent holds of one divided thing, and what the server has yet to hear of it.

use super::UNSHARED;
use crate::Time;
use crate::link::{Share, Usage};

#[derive(Debug, Default)]
pub(super) struct Holding {
    /// Whether the policy has the fleet divide this at all.
    divided: bool,
    share: Option<Share>,
    /// How many agents held shares when last heard, perhaps by an earlier process. 0 if unknown.
    pub(super) holders: u32,
    /// The share that is reported instead until the turns promised under it have come.
    previous: Option<(Share, Time)>,
    /// Whether to report even without demand.
    news: bool,
}

impl Holding {
    pub(super) fn set_divided(&mut self, divided: bool) {
        if self.divided != divided {
            *self = Self { divided, news: true, holders: self.holders, ..Self::default() };
        }
    }

    pub(super) fn is_divided(&self) -> bool {
        self.divided
    }

    pub(super) fn share(&self) -> Option<Share> {
        self.share
    }

    pub(super) fn fraction(&self) -> f64 {
        match self.share {
            _ if !self.divided => 1.0,
            Some(share) => share.fraction,
            // An even part, so that a whole fleet which restarts without the server stays in bounds.
            None if self.holders > 0 => 1.0 / f64::from(self.holders),
            None => UNSHARED,
        }
    }

    /// Takes a share, and says whether it is lower, which the server waits to hear confirmed.
    pub(super) fn follow(&mut self, share: Share, promised_until: Time) -> bool {
        let old = self.share.replace(share);
        if let Some(old) = old.filter(|old| share.fraction < old.fraction) {
            self.previous.get_or_insert((old, promised_until));
        }
        self.news |= old.is_none_or(|old| (old.seat, old.serial) != (share.seat, share.serial));
        self.previous.is_some()
    }

    pub(super) fn announce(&mut self) {
        self.news |= self.divided;
    }

    pub(super) fn usage(&mut self, asked: u64, taken: u64, now: Time) -> Option<Usage> {
        self.news |= self.previous.take_if(|&mut (_, until)| until <= now).is_some();
        let held = self.previous.map(|(share, _)| share).or(self.share);
        let worth_telling = std::mem::take(&mut self.news) || (self.divided && asked > 0);
        worth_telling.then_some(Usage { asked, taken, held, leaving: !self.divided })
    }
}
