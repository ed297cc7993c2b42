//! The fast path must decide exactly as a breaker that keeps every record and takes no shortcut.

use fuseboard_core::Clock;
use fuseboard_core::guard::{Guard, Outcome};
use fuseboard_core::policy::{BreakerRules, Resolved, Window};
use fuseboard_core::{State, Time};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::rig::{FAILURE, ms};

/// All times are in milliseconds.
#[derive(Default)]
struct Plain {
    rules: BreakerRules,
    state: State,
    generation: u32,
    /// Each record's time, and whether it failed and was slow.
    records: Vec<(u64, bool, bool)>,
    open_until: u64,
    permits_taken: u32,
}

impl Plain {
    fn enter(&mut self, state: State, now: u64) {
        let open_until = now + self.rules.open_for.as_millis() as u64;
        *self = Self {
            rules: self.rules,
            state,
            generation: self.generation + 1,
            open_until,
            ..Self::default()
        };
    }

    fn admit(&mut self, now: u64) -> Option<u32> {
        if self.state == State::Open && now > self.open_until {
            self.enter(State::HalfOpen, now);
        }
        match self.state {
            State::Closed => {}
            State::HalfOpen if self.permits_taken < self.rules.probes => self.permits_taken += 1,
            _ => return None,
        }
        Some(self.generation)
    }

    fn finish(&mut self, generation: u32, started: u64, outcome: Outcome<'_>, now: u64) {
        let slow = self.rules.slow_call.is_some_and(|limit| ms(now - started) > limit);
        if generation != self.generation {
            return;
        }
        if outcome == Outcome::Ignored {
            self.permits_taken = self.permits_taken.saturating_sub(1);
            return;
        }
        self.records.push((now, outcome == FAILURE, slow));
        let minimum = match (self.state, self.rules.window) {
            (State::HalfOpen, _) => self.rules.minimum_calls.min(self.rules.probes),
            (_, Window::Calls(size)) => {
                self.keep_newest(size);
                self.rules.minimum_calls.min(size)
            }
            (_, Window::Time(length)) => {
                self.records.retain(|record| now / 1_000 - record.0 / 1_000 < length.as_secs());
                self.rules.minimum_calls
            }
        };
        let reaches =
            |bad: usize, rate: f64| 100.0 * bad as f64 >= rate * self.records.len() as f64;
        let unhealthy =
            reaches(self.records.iter().filter(|record| record.1).count(), self.rules.failure_rate)
                || reaches(
                    self.records.iter().filter(|record| record.2).count(),
                    self.rules.slow_call_rate,
                );
        if self.records.len() >= minimum as usize && (unhealthy || self.state == State::HalfOpen) {
            self.enter(if unhealthy { State::Open } else { State::Closed }, now);
        }
    }

    fn keep_newest(&mut self, size: u32) {
        self.records.drain(..self.records.len().saturating_sub(size as usize));
    }

    fn change(&mut self, window: Window, failure_rate: f64) {
        match (self.state, self.rules.window, window) {
            (State::Closed, Window::Calls(_), Window::Calls(size)) => self.keep_newest(size),
            (State::Closed, Window::Time(_), Window::Time(_)) | (State::HalfOpen, ..) => {}
            _ => self.records.clear(),
        }
        self.rules = BreakerRules { window, failure_rate, ..self.rules };
    }
}

#[derive(Clone, Debug)]
enum Step {
    Start,
    Finish(usize, Outcome<'static>),
    Succeed(usize),
    Wait(u64),
    Report,
    Change(Window, u8),
}

struct OnThread(u64, usize);

impl Clock for OnThread {
    fn now(&self) -> Time {
        Time::from_millis(self.0)
    }

    fn thread(&self) -> usize {
        self.1
    }
}

fn window() -> impl Strategy<Value = Window> {
    prop_oneof![
        (1..30u32).prop_map(Window::Calls),
        (1..4u64).prop_map(|s| Window::Time(ms(s * 1_000)))
    ]
}

fn rules() -> impl Strategy<Value = BreakerRules> {
    let settings =
        (window(), 1..25u32, 1..=100u8, prop::option::of(1..400u64), 1..=100u8, 1..900u64, 1..5u32);
    settings.prop_map(|(window, minimum_calls, failures, slow_call, slow, open_for, probes)| {
        BreakerRules {
            window,
            minimum_calls,
            failure_rate: failures.into(),
            slow_call: slow_call.map(ms),
            slow_call_rate: slow.into(),
            open_for: ms(open_for),
            probes,
            probe_timeout: ms(3_600_000),
            ..BreakerRules::default()
        }
    })
}

fn step() -> impl Strategy<Value = Step> {
    let outcomes = vec![Outcome::Success, FAILURE, FAILURE, Outcome::Ignored];
    prop_oneof![
        12 => Just(Step::Start),
        12 => (0..8usize, prop::sample::select(outcomes)).prop_map(|(which, how)| Step::Finish(which, how)),
        5 => (1..12usize).prop_map(Step::Succeed),
        6 => (0..500u64).prop_map(Step::Wait),
        1 => Just(Step::Report),
        1 => (window(), 1..=100u8).prop_map(|(window, rate)| Step::Change(window, rate)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_fast_path_equals_a_plain_breaker(rules in rules(), steps in prop::collection::vec(step(), 0..250)) {
        let (guard, mut plain) = (Guard::new(4, 0), Plain { rules, ..Plain::default() });
        let resolved = |rules| Resolved { breaker: Some(rules), ..Resolved::default() };
        guard.configure(resolved(rules), Time::ZERO);
        let (mut now, mut running, mut asked, mut reported) = (0, Vec::new(), 0, 0);
        let mut state = State::Closed;
        let steps = steps.into_iter().flat_map(|step| match step {
            Step::Succeed(calls) => vec![Step::Succeed(1); calls],
            step => vec![step],
        });
        for (thread, step) in steps.enumerate() {
            let clock = OnThread(now, thread);
            let mut ending = None;
            match step {
                Step::Start | Step::Succeed(_) => {
                    let (ours, theirs) = (guard.try_acquire(&clock).ok(), plain.admit(now));
                    prop_assert_eq!(ours.is_some(), theirs.is_some());
                    asked += 1;
                    let call = ours.zip(theirs).map(|(ticket, generation)| (ticket, generation, now));
                    match step {
                        Step::Start => running.extend(call),
                        _ => ending = call.zip(Some(Outcome::Success)),
                    }
                }
                Step::Finish(which, how) if !running.is_empty() => {
                    ending = Some((running.remove(which % running.len()), how));
                }
                Step::Finish(..) => {}
                Step::Wait(millis) => now += millis,
                Step::Report => reported += guard.take_report(clock.now()).map_or(0, |r| r.traffic.attempts()),
                Step::Change(window, rate) => {
                    plain.change(window, rate.into());
                    guard.configure(resolved(plain.rules), clock.now());
                }
            }
            if let Some(((ticket, generation, started), how)) = ending {
                guard.finish(ticket, how, &clock);
                plain.finish(generation, started, how, now);
            }
            // Asking for the state would empty the striped counters, and so hide a late decision.
            state = guard.take_events().changes.last().map_or(state, |change| change.to);
            prop_assert_eq!(state, plain.state);
        }
        reported += guard.take_report(Time::from_millis(now)).map_or(0, |report| report.traffic.attempts());
        prop_assert_eq!(reported + running.len() as u64, asked);
    }
}
