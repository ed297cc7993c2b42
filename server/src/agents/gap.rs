//! How often a server lets its agents report.

use std::time::Duration;

use fuseboard_core::link::{MIN_REPORT_GAP, REPORT_TICK};

/// At the least gap this many agents send 50,000 reports a second, which is all that we invite.
const AGENTS_AT_LEAST_GAP: usize = 500;

/// The gap between reports for a server with so many agents.
///
/// It follows the agents, not the reports, because an outage makes them all hurry at once: a
/// measured rate would be known too late. Every agent is told of a change, so the gap moves in
/// doublings, and falls only when the load is well below the step.
pub(super) fn report_gap(current: Duration, agents: usize) -> Duration {
    let needed = |agents: usize| {
        let steps = agents.div_ceil(AGENTS_AT_LEAST_GAP).next_power_of_two();
        MIN_REPORT_GAP.saturating_mul(steps.try_into().unwrap_or(u32::MAX)).min(REPORT_TICK)
    };
    current.clamp(needed(agents), needed(agents + agents / 4))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gap_rises_with_the_agents_and_does_not_flap_at_a_step() {
        let mut gap = Duration::ZERO;
        let gaps = [0, 500, 501, 499, 400, 10_000, 1_000_000, 1].map(|agents| {
            gap = report_gap(gap, agents);
            gap.as_millis()
        });
        assert_eq!(gaps, [10, 10, 20, 20, 10, 320, 1_000, 10]);
    }
}
