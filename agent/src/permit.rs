//! Permits: one attempt that neither waits nor is retried, for code of any shape.

use std::borrow::Cow;
use std::mem::ManuallyDrop;

use fuseboard_core::Priority;
use fuseboard_core::guard::{Outcome, Permits};
use fuseboard_core::mechanism::Charge;

use crate::{CallContext, Guard, Refusal, runtime};

impl Guard {
    /// Asks for one attempt without waiting, from any kind of code. Nothing times it out or
    /// retries it. It has the priority of the [`CallContext`] in scope, and is refused if that has
    /// no time left.
    ///
    /// ```
    /// let agent = fuseboard_agent::Agent::local("policies: { db: { breaker: { minimum_calls: 1 } } }")?;
    /// let db = agent.guard("db")?;
    /// db.try_acquire()?.failure("connect");
    /// assert!(db.try_acquire().is_err());
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    #[inline(always)]
    pub fn try_acquire(&self) -> Result<Permit<'_>, Refusal> {
        self.permit().try_acquire()
    }

    /// Like [`Self::try_acquire`], with a priority, a key or a cost.
    ///
    /// ```
    /// let policy = "policies: { llm: { key_limit: { limit: 1000, per: 1m, scope: agent } } }";
    /// let agent = fuseboard_agent::Agent::local(policy)?;
    /// let llm = agent.guard("llm")?;
    /// let mut permit = llm.permit().key("acme").cost(100).try_acquire()?;
    /// permit.settle(1_200);
    /// permit.success();
    /// assert!(llm.permit().key("acme").try_acquire().is_err());
    /// assert!(llm.permit().key("globex").try_acquire().is_ok());
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    #[inline(always)]
    pub fn permit(&self) -> PermitRequest<'_, 'static> {
        PermitRequest { guard: self, priority: None, charge: Charge::default() }
    }
}

/// What a permit is asked for with. [`Guard::permit`] makes it.
#[derive(Clone, Copy, Debug)]
#[must_use = "ask for the permit with `try_acquire`"]
pub struct PermitRequest<'g, 'k> {
    guard: &'g Guard,
    priority: Option<Priority>,
    charge: Charge<'k>,
}

impl<'g> PermitRequest<'g, '_> {
    /// Says how much the attempt matters, as [`Call::priority`](crate::call::Call::priority) does.
    #[inline(always)]
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// Says whose `key_limit` the attempt counts against.
    #[inline(always)]
    pub fn key<'k>(self, key: &'k (impl AsRef<[u8]> + ?Sized)) -> PermitRequest<'g, 'k> {
        let Self { guard, priority, charge } = self;
        PermitRequest { guard, priority, charge: Charge { key: key.as_ref(), cost: charge.cost } }
    }

    /// Says how many tokens the attempt takes from its limits, in place of 1.
    #[inline(always)]
    pub fn cost(self, cost: u32) -> Self {
        Self { charge: Charge { cost, ..self.charge }, ..self }
    }

    /// Asks for the permit, without waiting.
    #[inline(always)]
    pub fn try_acquire(self) -> Result<Permit<'g>, Refusal> {
        runtime::restart_if_forked();
        let (Self { guard, priority, charge }, context) = (self, CallContext::current());
        let (priority, time_left) = (priority.or(context.priority()), context.time_left());
        let admitted = guard.core().try_acquire_within(priority, time_left, charge, guard.clock());
        guard.publish_events();
        match admitted {
            Ok(permits) => Ok(Permit(Some((Cow::Borrowed(guard), permits)))),
            Err(refusal) => Err(guard.refusal(refusal)),
        }
    }
}

/// One admitted attempt. Say how it ended; a permit that is just dropped counts as a `timeout`
/// if the dependency had its usual time to answer, and otherwise as nothing.
#[derive(Debug)]
#[must_use = "say how the attempt ended, with `success`, `failure` or `ignored`"]
pub struct Permit<'g>(Option<(Cow<'g, Guard>, Permits)>);

impl<'g> Permit<'g> {
    /// The attempt worked.
    #[inline(always)]
    pub fn success(self) {
        if let Some((guard, permits)) = self.into_parts() {
            guard.finish(permits, Outcome::Success);
        }
    }

    /// The attempt ended in an error of this class, such as `connect` or `http.503`. The policy's
    /// `failures` say whether that counts against the resource.
    pub fn failure(mut self, class: &str) {
        self.end(Outcome::Error(class));
    }

    /// The attempt says nothing about the resource.
    pub fn ignored(mut self) {
        self.end(Outcome::Ignored);
    }

    /// Charges the attempt its real cost. The difference to what it took is given back or owed.
    pub fn settle(&mut self, cost: u32) {
        if let Some((guard, permits)) = &mut self.0 {
            guard.core().settle(permits, cost, None, guard.clock());
            guard.publish_events();
        }
    }

    /// The same permit with a guard of its own, for another thread or task.
    pub fn into_owned(self) -> Permit<'static> {
        Permit(self.into_parts().map(|(guard, permits)| (Cow::Owned(guard.into_owned()), permits)))
    }

    /// A permit that may yet be dropped has to be copied through memory. Its parts need not be.
    #[inline(always)]
    fn into_parts(self) -> Option<(Cow<'g, Guard>, Permits)> {
        ManuallyDrop::new(self).0.take()
    }

    #[cold]
    fn end(&mut self, outcome: Outcome<'_>) {
        if let Some((guard, permits)) = self.0.take() {
            guard.finish(permits, outcome);
        }
    }
}

impl Drop for Permit<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.0.is_some() {
            self.end(Outcome::Abandoned);
        }
    }
}
