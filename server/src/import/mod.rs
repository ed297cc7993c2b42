//! Resilience4j and Hystrix configuration, as policies that behave the same way.
//!
//! A file becomes a `Source` of dotted keys. Each library's reader takes the keys that it can carry
//! over, and every key that is left gets a warning, so none is dropped in silence.

mod documents;
mod gateways;
mod hystrix;
mod keys;
mod resilience4j;
mod sections;
mod source;
mod unsupported;
mod values;

use fuseboard_core::name::ALL;
use fuseboard_core::policy::{PolicyFile, Switch};

pub use documents::{Environment, Syntax};
use source::Source;

/// The policies in `text`, and the warnings.
pub fn convert(
    text: &str,
    origin: &str,
    syntax: Syntax,
    environment: &Environment,
) -> anyhow::Result<(PolicyFile, Vec<String>)> {
    let source = documents::select(documents::read(text, origin, syntax)?, origin, environment)?;
    let mut policies = resilience4j::read(&source)?;
    for (name, older) in hystrix::read(&source, &Vec::from_iter(policies.keys().cloned()))? {
        let Some(newer) = policies.get_mut(&name) else {
            policies.insert(name, older);
            continue;
        };
        source.warn(format_args!(
            "`{name}` is set up for both libraries; where both give it a guard, Resilience4j's is kept"
        ));
        newer.timeout = newer.timeout.or(older.timeout);
        newer.breaker = newer.breaker.take().or(older.breaker);
        newer.bulkhead = newer.bulkhead.take().or(older.bulkhead);
    }
    // Neither library passes a guard from name to name. Here "*" and parent paths would, be they
    // in this file or already on the server.
    for (_, policy) in policies.iter_mut().filter(|(name, _)| *name != ALL) {
        policy.timeout.get_or_insert(Switch::Off);
        policy.breaker.get_or_insert(Switch::Off);
        policy.retry.get_or_insert(Switch::Off);
        policy.rate_limit.get_or_insert(Switch::Off);
        policy.bulkhead.get_or_insert(Switch::Off);
    }
    unsupported::report(&source);
    if policies.is_empty() {
        source.warn("found no Resilience4j instance and no Hystrix command");
    }
    Ok((PolicyFile { policies, ..PolicyFile::default() }, source.into_warnings()))
}
