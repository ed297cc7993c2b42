//! The breaker's permit.

/// The generation that admitted an attempt, and the attempt's role, packed into one `u64` so that
/// it stays in a register. The default is that of an attempt which no breaker judges.
#[derive(Debug, Default)]
pub(crate) struct Ticket(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Shadow mode let it run in spite of a refusal, so it stays out of every window.
    Unjudged,
    Plain,
    /// A probe that the fleet granted.
    FleetProbe,
    /// A probe of the local breaker, by its number.
    LocalProbe(u32),
}

impl Ticket {
    const ROLE_BITS: u32 = 20;
    /// Probes are numbered modulo this.
    pub(super) const PROBES: u32 = (1 << Self::ROLE_BITS) - 3;

    #[inline(always)]
    pub(super) fn new(generation: u64, role: Role) -> Self {
        let role = match role {
            Role::Unjudged => 0,
            Role::Plain => 1,
            Role::FleetProbe => 2,
            Role::LocalProbe(number) => 3 + u64::from(number),
        };
        Self(generation << Self::ROLE_BITS | role)
    }

    /// Keeps a late result from deciding a newer state.
    #[inline(always)]
    pub(super) fn generation(&self) -> u64 {
        self.0 >> Self::ROLE_BITS
    }

    #[inline(always)]
    pub(super) fn role(&self) -> Role {
        match self.0 as u32 & ((1 << Self::ROLE_BITS) - 1) {
            0 => Role::Unjudged,
            1 => Role::Plain,
            2 => Role::FleetProbe,
            probe => Role::LocalProbe(probe - 3),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_keeps_its_parts_apart() {
        let probes = [Role::LocalProbe(0), Role::LocalProbe(Ticket::PROBES - 1)];
        for role in [Role::Plain, Role::FleetProbe, Role::Unjudged].into_iter().chain(probes) {
            for generation in [0, 7, (1 << 40) - 1] {
                let ticket = Ticket::new(generation, role);
                assert_eq!((ticket.generation(), ticket.role()), (generation, role));
            }
        }
    }
}
