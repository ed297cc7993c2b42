//! The time between attempts: retry waits, pauses, and the request to stop that interrupts both.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use fuseboard_core::batch::{Action, Failure, PauseBudget, Step};
use fuseboard_core::{guard, retry};

use super::{Batch, Cause, Job};
use crate::call::Failed;
use crate::call::timer::Timer;
use crate::{Error, Outcome};

/// How the attempts at one step ended, short of success.
pub(super) enum GaveUp<E> {
    Skippable { error: E, outage_ruled_out: bool },
    Fatal(Failed<E>),
}

/// The attempts at one step so far.
pub(super) struct StepAttempts<E> {
    step: Step,
    repeatable: bool,
    count: u32,
    earlier_error: Option<E>,
}

impl<E> StepAttempts<E> {
    pub(super) fn new(step: Step, repeatable: bool) -> Self {
        Self { step, repeatable, count: 0, earlier_error: None }
    }
}

/// Does a run's waiting, and counts its retries and pauses.
pub(super) struct Waiter<'a, S> {
    pub(super) batch: Batch,
    pub(super) pause_budget: PauseBudget,
    pub(super) paused: Duration,
    pub(super) retries: u64,
    stop: Pin<&'a mut S>,
}

impl<'a, S: Future<Output = ()>> Waiter<'a, S> {
    pub(super) fn new(batch: Batch, stop: Pin<&'a mut S>) -> Self {
        let pause_budget = PauseBudget::new(batch.max_pause);
        Self { batch, pause_budget, paused: Duration::ZERO, retries: 0, stop }
    }

    /// Waits until the next attempt is due, or returns why the step is given up.
    pub(super) async fn after_failure<J: Job>(
        &mut self,
        attempts: &mut StepAttempts<J::Error>,
        error: Error<J::Error>,
    ) -> Result<Option<GaveUp<J::Error>>, Cause<J::Error>> {
        let outcome = match &error {
            Error::Call(error) => J::classify(error),
            Error::Timeout(_) => Outcome::failure(retry::TIMEOUT),
            // A refused write was never made, so it uses up no attempt.
            Error::Refused(refusal) => {
                let Some(wait) = self.pause_budget.take(refusal.retry_after()) else {
                    return Err(Cause::Stalled(error));
                };
                return self.pause(wait).await.map(|()| None);
            }
        };
        attempts.count = attempts.count.saturating_add(1);
        // Only an empty retry budget goes round again, to decide anew after the pause.
        loop {
            let action = self.action(attempts, &outcome);
            let pause = match action {
                Action::Retry(wait) => break self.wait(wait).await?,
                Action::Pause(Some(asked)) => self.pause_budget.take_exact(asked),
                Action::Pause(None) | Action::AwaitBudget => self.pause_budget.take(None),
                Action::GiveUp { exhausted, skippable, outage_ruled_out } => {
                    return Ok(Some(match error {
                        Error::Call(error) if skippable => {
                            GaveUp::Skippable { error, outage_ruled_out }
                        }
                        cause => GaveUp::Fatal(Failed {
                            cause,
                            earlier_error: attempts.earlier_error.take(),
                            attempts: attempts.count,
                            exhausted,
                        }),
                    }));
                }
            };
            let Some(pause) = pause else { return Err(Cause::Stalled(error)) };
            self.pause(pause).await?;
            if action != Action::AwaitBudget {
                break;
            }
        }
        self.retries += 1;
        if let Error::Call(error) = error {
            attempts.earlier_error = Some(error);
        }
        Ok(None)
    }

    fn action<E>(&self, attempts: &StepAttempts<E>, outcome: &Outcome) -> Action {
        let &StepAttempts { step, repeatable, count: attempts, .. } = attempts;
        let Batch { guard, skips, .. } = &self.batch;
        let Some(failure) = failure(outcome) else {
            return Action::GiveUp { exhausted: false, skippable: false, outage_ruled_out: true };
        };
        failure.action(step, repeatable, skips, &guard.core().rules(), guard.state(), || {
            let (class, advice) = (failure.class, failure.advice);
            guard.core().next_attempt(
                retry::Failure { class, advice, attempts, time_left: None },
                guard.now(),
            )
        })
    }

    pub(super) async fn pause<E>(&mut self, wait: Duration) -> Result<(), Cause<E>> {
        tracing::debug!(resource = self.batch.guard.name(), ?wait, "the batch pauses");
        let began = self.batch.guard.now();
        let result = self.wait(wait).await;
        self.paused += self.batch.guard.now().since(began);
        result
    }

    /// Even a wait of zero checks for a stop, and yields to other tasks if the job never does.
    pub(super) async fn wait<E>(&mut self, wait: Duration) -> Result<(), Cause<E>> {
        tokio::task::coop::consume_budget().await;
        let guard = &self.batch.guard;
        let until = guard.now() + wait;
        let mut timer = pin!(Timer::new());
        poll_fn(|cx| match self.stop.as_mut().poll(cx) {
            Poll::Ready(()) => Poll::Ready(Err(Cause::Stopped)),
            Poll::Pending if wait.is_zero() => Poll::Ready(Ok(())),
            Poll::Pending => timer.as_mut().poll_until(until, || guard.now(), cx).map(Ok),
        })
        .await
    }
}

pub(super) fn failure(outcome: &Outcome) -> Option<Failure<'_>> {
    let guard::Outcome::Error(class) = outcome.as_core() else { return None };
    Some(Failure { class, advice: outcome.advice })
}
