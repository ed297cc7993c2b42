//! A guard with a clock that the test moves.

use std::cell::RefCell;
use std::time::Duration;

use fuseboard_core::guard::{Guard, Outcome, Permits};
use fuseboard_core::link::Report;
use fuseboard_core::mechanism::Refused;
use fuseboard_core::policy::PolicyFile;
use fuseboard_core::{State, Time};

pub(crate) const FAILURE: Outcome<'_> = Outcome::Error("error");

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) struct Rig {
    pub(crate) guard: Guard,
    pub(crate) now: Time,
    history: RefCell<Vec<(u64, State)>>,
}

impl Rig {
    pub(crate) fn new(policy: &str) -> Self {
        let rig = Self { guard: Guard::new(1, 7), now: Time::ZERO, history: RefCell::default() };
        rig.configure(policy);
        rig.report();
        rig.guard.take_events();
        rig
    }

    pub(crate) fn configure(&self, policy: &str) {
        let file =
            PolicyFile::parse(&format!("policies: {{ db: {{ {policy} }} }}"), "test").unwrap();
        self.guard.configure(file.to_set().unwrap().resolve("db"), self.now);
    }

    pub(crate) fn at(&mut self, millis: u64) -> &mut Self {
        self.now = Time::from_millis(millis);
        self
    }

    pub(crate) fn admit(&self) -> Result<Permits, Refused> {
        self.guard.try_acquire(&self.now).map_err(|refusal| refusal.refused)
    }

    pub(crate) fn finish(&self, ticket: Permits, outcome: Outcome<'_>) {
        self.guard.finish(ticket, outcome, &self.now);
    }

    /// Tries so many instant calls, and says how many were admitted.
    pub(crate) fn calls(&self, calls: usize, outcome: Outcome<'_>) -> usize {
        (0..calls)
            .filter_map(|_| self.admit().ok().map(|ticket| self.finish(ticket, outcome)))
            .count()
    }

    pub(crate) fn state(&self) -> State {
        self.guard.state(self.now)
    }

    pub(crate) fn report(&self) -> Report {
        self.guard.take_report(self.now).unwrap_or_default()
    }

    pub(crate) fn history(&self) -> Vec<(u64, State)> {
        let changes = self.guard.take_events().changes.into_iter();
        self.history.borrow_mut().extend(changes.map(|change| (change.at.as_millis(), change.to)));
        self.history.borrow().clone()
    }
}
