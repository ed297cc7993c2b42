//! One attempt's way past the guards: the breaker, then the rate limit, then the bulkhead.
//!
//! A refusal gives back all that the earlier guards handed out. Whoever holds a [`Pass`] or a
//! [`Waiting`] must end it, on every path and when dropped.

use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Duration;

use fuseboard_core::Time;
use fuseboard_core::breaker::{Outcome, Refused, Ticket};
use fuseboard_core::bulkhead::{Entry, Place, Slot};
use fuseboard_core::link::GuardKind;
use fuseboard_core::policy::Judgement;
use fuseboard_core::retry::TIMEOUT;
use fuseboard_core::share::Token;

use super::Guard;
use crate::error::Refusal;

/// All that a running attempt holds.
#[derive(Debug)]
pub(crate) struct Pass {
    ticket: Ticket,
    pub(crate) slot: Option<Slot>,
}

/// What an attempt can afford, and what it needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    /// The latest start that is of any use. [`Time::ZERO`] means no wait at all.
    pub(crate) until: Time,
    pub(crate) needs_thread: bool,
}

/// An attempt that waits for its token or, with a place, for its slot.
#[derive(Debug)]
pub(crate) struct Waiting {
    /// When the token is due, or when the place is given up.
    pub(crate) wake_at: Time,
    ticket: Ticket,
    token: Token,
    place: Option<Place>,
    patience: Patience,
}

pub(crate) enum Admission {
    In(Pass),
    /// Boxed, so that the calls which need not wait have less to carry.
    Waiting(Box<Waiting>),
}

impl From<Waiting> for Admission {
    #[inline]
    fn from(waiting: Waiting) -> Self {
        Self::Waiting(Box::new(waiting))
    }
}

impl Guard {
    /// Admits an attempt now or not at all.
    #[inline(always)]
    pub(crate) fn try_enter(&self) -> Result<Pass, Refusal> {
        match self.enter(Patience { until: Time::ZERO, needs_thread: false })? {
            Admission::In(pass) => Ok(pass),
            Admission::Waiting(waiting) => {
                self.withdraw(*waiting);
                Err(self.refusal(GuardKind::RateLimit, Refused::FOR_NOW))
            }
        }
    }

    /// Admits a hedge now or not at all. The budget pays last, so only for a hedge that runs.
    pub(crate) fn enter_hedge(&self, needs_thread: bool, now: Time) -> Option<Pass> {
        let ticket = self.circuit().admit(self.clock()).ok()?;
        if let Ok(token) = self.allowances().take_token(self.clock(), Duration::ZERO) {
            let entry = self.0.bulkhead.enter(false, needs_thread, self.clock());
            let has_room = token.ready_at().is_none() && !matches!(entry, Entry::Full);
            let slot = if let Entry::Admitted(slot) = entry { Some(slot) } else { None };
            if has_room && self.allowances().take_repeat(now) {
                return Some(Pass { ticket, slot });
            }
            self.release(slot, false);
            self.allowances().return_token(token);
        }
        self.circuit().give_back(ticket, self.clock());
        None
    }

    #[inline(always)]
    pub(crate) fn enter(&self, patience: Patience) -> Result<Admission, Refusal> {
        let ticket = self.enter_breaker()?;
        if !self.0.limited.load(Ordering::Relaxed) && !patience.needs_thread {
            return Ok(Admission::In(Pass { ticket, slot: None }));
        }
        self.enter_limits(ticket, patience)
    }

    #[inline(always)]
    fn enter_breaker(&self) -> Result<Ticket, Refusal> {
        let ticket = self.circuit().admit(self.clock());
        ticket.map_err(|no| self.refusal(GuardKind::Breaker, no))
    }

    #[inline(always)]
    fn enter_limits(&self, ticket: Ticket, patience: Patience) -> Result<Admission, Refusal> {
        if ticket.is_shadowed() {
            return Ok(Admission::In(Pass { ticket, slot: None }));
        }
        let affordable = match patience.until {
            Time::ZERO => Duration::ZERO,
            Time::NEVER => Duration::MAX,
            until => until.since(self.now()),
        };
        let token = match self.allowances().take_token(self.clock(), affordable) {
            Ok(token) => token,
            Err(no) => return self.refuse(ticket, GuardKind::RateLimit, no),
        };
        match token.ready_at().filter(|_| !self.is_shadow()) {
            Some(wake_at) => Ok(Waiting { wake_at, ticket, token, place: None, patience }.into()),
            None => self.enter_bulkhead(ticket, token, patience),
        }
    }

    #[inline(always)]
    fn enter_bulkhead(
        &self,
        ticket: Ticket,
        token: Token,
        patience: Patience,
    ) -> Result<Admission, Refusal> {
        let may_wait = patience.until != Time::ZERO && !self.is_shadow();
        match self.0.bulkhead.enter(may_wait, patience.needs_thread, self.clock()) {
            Entry::Unlimited => Ok(Admission::In(Pass { ticket, slot: None })),
            Entry::Admitted(slot) => Ok(Admission::In(Pass { ticket, slot: Some(slot) })),
            Entry::Queued(place, max_wait) => {
                let wake_at = patience.until.min(self.now() + max_wait);
                Ok(Waiting { wake_at, ticket, token, place: Some(place), patience }.into())
            }
            Entry::Full => {
                self.allowances().return_token(token);
                self.refuse(ticket, GuardKind::Bulkhead, Refused::FOR_NOW)
            }
        }
    }

    /// Takes a waiting attempt as far as it can go. `due` says that its `wake_at` has come.
    pub(crate) fn resume(
        &self,
        mut waiting: Box<Waiting>,
        due: bool,
        waker: &Waker,
    ) -> Result<Admission, Refusal> {
        let token = waiting.token;
        // A slot that comes with no time left would load the resource, and blame it for a timeout.
        if let Some(place) = waiting.place.take_if(|_| self.now() >= waiting.patience.until) {
            return self.give_up(place, *waiting);
        }
        let admission = match waiting
            .place
            .take()
            .map(|place| self.0.bulkhead.claim(place, waker, self.clock()))
        {
            None if due => self.enter_bulkhead(waiting.ticket, token, waiting.patience)?,
            None => return Ok(Admission::Waiting(waiting)),
            Some(Ok(slot)) => Admission::In(Pass { ticket: waiting.ticket, slot: Some(slot) }),
            Some(Err(place)) if due => return self.give_up(place, *waiting),
            Some(Err(place)) => {
                waiting.place = Some(place);
                return Ok(Admission::Waiting(waiting));
            }
        };
        match admission {
            // It has just joined the queue, which does not know its waker yet.
            Admission::Waiting(queued) => self.resume(queued, false, waker),
            Admission::In(Pass { ticket, slot }) => {
                match self.circuit().renew(ticket, self.clock()) {
                    Ok(ticket) => Ok(Admission::In(Pass { ticket, slot })),
                    Err(no) => {
                        self.release(slot, false);
                        self.allowances().return_token(token);
                        Err(self.refusal(GuardKind::Breaker, no))
                    }
                }
            }
        }
    }

    fn give_up(&self, place: Place, waiting: Waiting) -> Result<Admission, Refusal> {
        self.0.bulkhead.leave(place);
        self.allowances().return_token(waiting.token);
        self.refuse(waiting.ticket, GuardKind::Bulkhead, Refused::FOR_NOW)
    }

    /// Gives back all that a waiting attempt holds.
    pub(crate) fn withdraw(&self, waiting: Waiting) {
        if let Some(place) = waiting.place {
            self.0.bulkhead.leave(place);
        }
        self.allowances().return_token(waiting.token);
        self.circuit().give_back(waiting.ticket, self.clock());
    }

    /// Ends an attempt, and says what it counted as.
    #[inline(always)]
    pub(crate) fn finish(&self, Pass { ticket, slot }: Pass, outcome: Outcome<'_>) -> Judgement {
        // The breaker hears first, so that a waiter does not start on a slot freed by the last straw.
        let judgement = self.circuit().finish(ticket, outcome, self.clock());
        self.release(slot, judgement == Judgement::Success || outcome == Outcome::Error(TIMEOUT));
        judgement
    }

    #[inline(always)]
    pub(crate) fn release(&self, slot: Option<Slot>, telling: bool) {
        if let Some(slot) = slot {
            self.0.bulkhead.release(slot, telling, self.clock());
        }
    }

    #[inline(always)]
    fn refuse(&self, ticket: Ticket, by: GuardKind, no: Refused) -> Result<Admission, Refusal> {
        match self.count_refusal(ticket, by) {
            Some(ticket) => Ok(Admission::In(Pass { ticket, slot: None })),
            None => Err(self.refusal(by, no)),
        }
    }

    /// In shadow mode the attempt runs all the same, with this ticket.
    #[cold]
    fn count_refusal(&self, ticket: Ticket, by: GuardKind) -> Option<Ticket> {
        let shadow = self.is_shadow();
        self.circuit().count_refusal(by, shadow, self.clock());
        if shadow {
            return Some(self.circuit().shadow(ticket, self.clock()));
        }
        self.circuit().give_back(ticket, self.clock());
        None
    }

    #[inline(always)]
    fn refusal(&self, guard: GuardKind, no: Refused) -> Refusal {
        Refusal { resource: self.0.labels.take(), guard, no }
    }
}
