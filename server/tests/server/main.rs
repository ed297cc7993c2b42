//! The server as raw gRPC clients see it.
#![expect(clippy::unwrap_used, reason = "the shared code of tests may panic too")]

mod access;
mod agents;
mod alerts;
mod dashboard;
mod eureka;
mod lifecycle;
mod limits;
mod policies;
mod receivers;
mod registry;
mod states;
mod support;
