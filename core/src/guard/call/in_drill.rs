//! A call while a drill is on: it keeps the attempts that are harmed from its driver.

use std::task::Waker;

use super::{AttemptReport, Call, NO_TIME_LEFT, Step};
use crate::guard::{Attempt, Expired, Guard, Outcome, Refusal};
use crate::link::INJECTED;
use crate::retry::{Advice, Next};
use crate::{Clock, Time};

#[derive(Debug, Default)]
pub(super) struct InDrill {
    delayed: Vec<Delayed>,
    /// The limit that ended the call, if an attempt passed one while it was delayed.
    pub(super) expired: Option<Expired>,
    /// Why no attempt followed the one that the drill ended.
    pub(super) end: Option<Next>,
}

#[derive(Debug)]
struct Delayed {
    attempt: Attempt,
    until: Time,
    fails: bool,
}

impl Delayed {
    fn wake_at(&self) -> Time {
        self.until.min(self.attempt.wake_at())
    }
}

impl Call {
    #[inline]
    pub(super) fn delayed_until(&self) -> Time {
        let soonest = |drill: &InDrill| drill.delayed.iter().map(Delayed::wake_at).min();
        self.drill.as_deref().and_then(soonest).unwrap_or(Time::NEVER)
    }

    #[cold]
    pub(super) fn end_delayed(&mut self, guard: &Guard, outcome: Outcome<'_>, clock: &impl Clock) {
        for mut delayed in self.drill.iter_mut().flat_map(|drill| drill.delayed.drain(..)) {
            delayed.attempt.finish(guard, outcome, clock);
        }
    }

    #[cold]
    pub(super) fn poll_in_drill(
        &mut self,
        next: &mut Attempt,
        guard: &Guard,
        is_repeatable: &dyn Fn() -> bool,
        waker: &Waker,
        clock: &impl Clock,
    ) -> Step<()> {
        loop {
            let now = self.now(clock);
            let delayed = &mut self.drill.get_or_insert_default().delayed;
            let Some(due) = delayed.iter().position(|it| it.wake_at() <= now) else {
                let mut attempt = Attempt::default();
                match self.advance(&mut attempt, guard, is_repeatable, waker, clock) {
                    Step::Run(()) => {
                        let harm = guard.drills.draw(now);
                        attempt.time_from(now);
                        let delayed =
                            Delayed { attempt, until: now + harm.delay, fails: harm.fails };
                        self.drill.get_or_insert_default().delayed.push(delayed);
                        continue;
                    }
                    Step::Wait(until) => return Step::Wait(until.min(self.delayed_until())),
                    refused @ Step::Refused(_) => return refused,
                }
            };
            let mut due = delayed.remove(due);
            let expired = due.attempt.handle_timeout(guard, now, clock);
            let (outcome, refusal) = match expired {
                Some(expired) => (expired.outcome, NO_TIME_LEFT),
                // Only a limit in shadow mode has passed.
                None if now < due.until => {
                    delayed.push(due);
                    continue;
                }
                None if due.fails => (Outcome::Error(INJECTED), Refusal::INJECTED),
                None => {
                    *next = due.attempt;
                    return Step::Run(());
                }
            };
            let report = AttemptReport { outcome, advice: Advice::None };
            if let end @ Some(_) =
                self.report(guard, &mut due.attempt, report, is_repeatable, clock)
            {
                let drill = self.drill.get_or_insert_default();
                (drill.expired, drill.end) = (expired, end);
                return Step::Refused(refusal);
            }
        }
    }
}
