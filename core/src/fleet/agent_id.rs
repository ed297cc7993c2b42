//! The key under which an agent is looked up, several times for each resource of each report.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

/// One stream of one agent. The owner of the [`Fleet`](super::Fleet) chooses the numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AgentId(pub u64);

/// No client chooses an id, so its hash need not resist one.
pub(super) type ByAgent<T> = HashMap<AgentId, T, BuildHasherDefault<IdHasher>>;

#[derive(Default)]
pub(super) struct IdHasher(u64);

impl Hasher for IdHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn write_u64(&mut self, number: u64) {
        self.0 = (self.0 ^ number).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
