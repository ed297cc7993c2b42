//! Where the instances of each service are, how long they stay listed, and who hears of a change.

mod absent;
mod ids;
mod instance;
mod leases;
mod recent;
mod status_call;
mod table;
#[cfg(test)]
mod tests;
mod watchers;

pub use absent::{MAX_ABSENT, OVERRIDE_KEPT_FOR};
pub use ids::unescaped;
pub use instance::{
    DEFAULT_LEASE, Instance, Invalid, Key, MAX_BYTES, MAX_METADATA_KEYS, Override, Registration,
    Status, service_name,
};
pub use status_call::{ANONYMOUS, StatusCaller, StatusEffect};
pub use table::{Health, MAX_INSTANCES, MAX_INSTANCES_OF_A_SERVICE, Refused, Registry};
pub use watchers::{MAX_WATCHED, News, WatcherId};
