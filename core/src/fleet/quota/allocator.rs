//! Divides one rate among agents, so that what they may be using never adds up to more than it.
//!
//! A share is lowered first. Only when its agent has confirmed that does another rise.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::demand::{Demand, split};
use super::{ROUND, Terms};
use crate::Time;
use crate::fleet::AgentId;
use crate::link::{RECONNECT_CAP, REPORT_TICK, Share, Usage};
use crate::share::{RESERVED_FOR, SAVINGS, SMALL_SHARE, UNSHARED};

/// A share within this part of its due is not worth a message.
const TOLERANCE: f64 = 0.08;
/// How often a strict share is renewed.
const RENEWAL: Duration = Duration::from_secs(5);
/// The longest that a call stays unreported by an agent that is in touch.
const REPORT_LAG: Duration = Duration::from_millis(1_250);
/// Less of the whole than this is rounding.
const DUST: f64 = 1e-9;

#[derive(Clone, Copy, Debug, Default)]
struct Member {
    share: Share,
    /// The most that it may still be using: more than `share` until a lowering has taken effect.
    held: f64,
    /// When `held` falls to `share`, once the agent has confirmed that.
    frees_at: Option<Time>,
    demand: Demand,
    heard: Time,
    told: Time,
}

#[derive(Debug)]
pub(super) struct Divider {
    pub(super) terms: Terms,
    members: BTreeMap<AgentId, Member>,
    /// Agents that have gone, by seat, each reserved until its `frees_at`.
    absent: BTreeMap<u64, Member>,
    /// Calls that the fleet as a whole could have made, and has not.
    surplus: f64,
    /// The part of the rate whose use is reported, as of `counted_to`.
    watched: f64,
    counted_to: Time,
    /// When this server took over from one whose shares may live on.
    restarted: Option<Time>,
    /// The agents whose share must be sent afresh.
    pub(super) stale: BTreeSet<AgentId>,
}

impl Divider {
    pub(super) fn new(terms: Terms, restarted: Option<Time>, now: Time) -> Self {
        let (members, absent, stale) = Default::default();
        let (surplus, watched) = (0.0, 0.0);
        Self { terms, members, absent, surplus, watched, counted_to: now, restarted, stale }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.members.is_empty() && self.absent.is_empty()
    }

    pub(super) fn share(&self, agent: AgentId) -> Option<Share> {
        let holders = self.members.len() as u32;
        self.members.get(&agent).map(|member| Share { holders, ..member.share })
    }

    pub(super) fn report(&mut self, agent: AgentId, seat: u64, usage: &Usage, now: Time) {
        if usage.leaving {
            return self.leave(agent, Duration::ZERO, now);
        }
        if !self.members.contains_key(&agent) {
            self.join(agent, seat, usage.held, now);
        }
        let may_refund = self.spend_surplus(usage.taken, now);
        let Some(member) = self.members.get_mut(&agent) else { return };
        member.heard = now;
        member.demand.record(usage.asked, now);
        let Share { seat, serial, fraction, .. } = member.share;
        match usage.held {
            Some(held) if (held.seat, held.serial) == (seat, serial) && member.held > fraction => {
                member.frees_at.get_or_insert(now + self.terms.hold);
            }
            Some(_) => {}
            None => drop(self.stale.insert(agent)),
        }
        if may_refund && usage.taken > 0 && fraction * self.terms.calls <= 4.0 * SMALL_SHARE {
            member.share.refunded = member.share.refunded.saturating_add(usage.taken);
            self.stale.insert(agent);
        }
    }

    /// Seats an agent with the share that it brings, which an earlier stream or server gave it.
    fn join(&mut self, agent: AgentId, seat: u64, claim: Option<Share>, now: Time) {
        let before = claim.and_then(|claim| self.absent.remove(&claim.seat)).unwrap_or_default();
        let fraction = match claim {
            // Its reservation may have ended, and gone to others, while its process was paused.
            Some(claim)
                if self.terms.strict && !self.is_blind(now) && claim.fraction > before.held =>
            {
                let all = self.members.values().chain(self.absent.values());
                claim.fraction.min(1.0 - all.map(|member| member.held).sum::<f64>()).max(0.0)
            }
            Some(claim) => claim.fraction,
            None if !self.terms.strict => UNSHARED.min(1.0 / (self.members.len() + 1) as f64),
            None => 0.0,
        };
        // It keeps its seat, since this stream too may end before it hears of a new one.
        let old = claim.unwrap_or(Share { seat, ..Share::default() });
        let serial = old.serial.max(before.share.serial).wrapping_add(1);
        let member = Member {
            share: Share { serial, fraction, ..old },
            held: fraction.max(before.held),
            demand: before.demand.resume(now),
            told: now,
            ..Member::default()
        };
        self.members.insert(agent, member);
        self.stale.insert(agent);
    }

    /// Removes an agent, and keeps its share from others for as long as it may go on using it.
    pub(super) fn leave(&mut self, agent: AgentId, reserved_for: Duration, now: Time) {
        if let Some(member) = self.members.remove(&agent) {
            let frees_at = Some(now + reserved_for + self.terms.hold);
            self.absent.insert(member.share.seat, Member { frees_at, ..member });
        }
    }

    /// Counts reported calls, and says whether there is room for them and for all unreported ones.
    fn spend_surplus(&mut self, taken: u64, now: Time) -> bool {
        let (rate, calls) = (self.terms.per_second(), self.terms.calls);
        let earned = self.watched * rate * now.since(self.counted_to).as_secs_f64();
        // Agents save the other half. No honest fleet can owe more than all that they save.
        let most = calls * SAVINGS / 2.0;
        let least = -(most + self.members.len() as f64);
        self.surplus = ((self.surplus + earned).min(most) - taken as f64).max(least);
        self.counted_to = now;
        self.terms.refunds && self.surplus >= rate * REPORT_LAG.as_secs_f64()
    }

    /// Whether agents may still be using shares that this server has not heard of.
    fn is_blind(&self, now: Time) -> bool {
        let wait = if self.terms.strict {
            RESERVED_FOR + self.terms.hold
        } else {
            RECONNECT_CAP + REPORT_TICK
        };
        self.restarted.is_some_and(|at| now < at + wait)
    }

    pub(super) fn round(&mut self, now: Time) {
        self.spend_surplus(0, now);
        self.absent.retain(|_, member| member.frees_at.is_some_and(|at| now < at));
        let (mut heard, mut silent) = (0.0, 0.0);
        for (&agent, member) in &mut self.members {
            member.demand.catch_up(now);
            if member.frees_at.take_if(|at| *at <= now).is_some() {
                member.held = member.share.fraction;
            }
            if self.terms.strict && now.since(member.told) >= RENEWAL {
                member.told = now;
                self.stale.insert(agent);
            }
            // Strict agents report every tick, so a silent one may be calling behind a partition.
            let in_touch = !self.terms.strict || now.since(member.heard) <= REPORT_LAG;
            *if in_touch { &mut heard } else { &mut silent } += member.held;
        }
        let reserved: f64 = self.absent.values().map(|member| member.held).sum();
        let whole = if self.is_blind(now) { heard + silent } else { 1.0 - reserved };
        // Or a service that crashed and came back would be shut out by its own reservation.
        let whole = whole.clamp(if self.terms.strict { 0.0 } else { UNSHARED }, 1.0);
        self.watched = (whole - silent).max(0.0);
        self.rebalance(whole, now);
    }

    fn rebalance(&mut self, whole: f64, now: Time) {
        let rate = self.terms.per_second().max(f64::MIN_POSITIVE);
        let wants: Vec<_> = self.members.values().map(|it| it.demand.per_second() / rate).collect();
        let mut all: Vec<_> = self.members.iter_mut().zip(split(whole, &wants)).collect();
        let spare = whole - all.iter().map(|((_, it), _)| it.share.fraction).sum::<f64>();
        let free = whole - all.iter().map(|((_, it), _)| it.held).sum::<f64>();
        let tolerance = if spare > whole * TOLERANCE / 4.0 { 0.0 } else { TOLERANCE };
        let lack = |member: &Member, due: f64| {
            let has = member.share.fraction;
            if has < due * (1.0 - tolerance) { due - has } else { 0.0 }
        };
        let needed: f64 = all.iter().map(|((_, member), due)| lack(member, *due)).sum();
        let mut owed = needed - spare;
        let served = (free / needed).min(1.0);

        // The largest excess goes first, so that few agents are disturbed.
        all.sort_by(|((_, a), a_due), ((_, b), b_due)| {
            (a_due - a.share.fraction).total_cmp(&(b_due - b.share.fraction))
        });
        for ((&agent, member), due) in all {
            let (has, lacks) = (member.share.fraction, lack(member, due));
            let fraction = if lacks > DUST && served > TOLERANCE {
                has + lacks * served
            } else if owed > DUST && has > due + DUST && member.held <= has {
                owed -= has - due;
                due
            } else {
                continue;
            };
            member.share =
                Share { fraction, serial: member.share.serial.wrapping_add(1), ..member.share };
            // What the agent confirmed was another share.
            (member.held, member.frees_at) = (member.held.max(fraction), None);
            member.told = now;
            self.stale.insert(agent);
        }
    }

    /// When the round after one at `now` is due.
    pub(super) fn next_round(&self, now: Time) -> Time {
        let unsettled = self.members.values().any(|member| member.held > member.share.fraction);
        now + if unsettled { ROUND / 4 } else { ROUND }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn strict() -> Divider {
        let per = Duration::from_secs(10);
        Divider::new(
            Terms { calls: 100.0, per, strict: true, hold: per, refunds: false },
            None,
            Time::ZERO,
        )
    }

    /// Reports at a whole second, runs a round, and returns the agent's share.
    fn report(
        divider: &mut Divider,
        agent: u64,
        held: Option<Share>,
        second: u64,
    ) -> Option<Share> {
        let now = Time::from_millis(second * 1_000);
        divider.report(AgentId(agent), agent, &Usage { held, ..Usage::default() }, now);
        divider.round(now);
        divider.share(AgentId(agent))
    }

    #[test]
    fn an_agent_that_reconnects_twice_before_it_hears_anything_keeps_its_share() {
        let mut divider = strict();
        let held = report(&mut divider, 1, None, 0);
        for stream in [2, 3] {
            divider.leave(AgentId(stream - 1), RESERVED_FOR, Time::ZERO);
            assert_eq!(report(&mut divider, stream, held, 0).unwrap().fraction, 1.0);
        }
    }

    #[test]
    fn a_claim_whose_reservation_has_ended_gets_only_what_is_free() {
        let mut divider = strict();
        let stale = report(&mut divider, 1, None, 0);
        divider.leave(AgentId(1), RESERVED_FOR, Time::ZERO);
        assert_eq!(report(&mut divider, 2, None, 41).unwrap().fraction, 1.0);
        assert_eq!(report(&mut divider, 3, stale, 42).unwrap().fraction, 0.0);
    }

    #[test]
    fn an_old_confirmation_does_not_free_a_later_lowering() {
        let mut divider = strict();
        report(&mut divider, 1, None, 0);
        let member = divider.members.get_mut(&AgentId(1)).unwrap();
        (member.share.fraction, member.held) = (0.1, 0.3);
        member.frees_at = Some(Time::from_millis(10_000));
        assert!(report(&mut divider, 1, None, 3).unwrap().fraction > 0.7);
        report(&mut divider, 2, None, 9);
        assert!(report(&mut divider, 2, None, 11).unwrap().fraction < 0.25);
    }
}
