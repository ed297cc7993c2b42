//! The caller's side of the registry: what it believes of a service, and which instance gets a call.

mod balancer;
mod instance;
mod mirror;
#[cfg(test)]
mod tests;

pub use balancer::{Balancer, Endpoint, Pick};
pub use instance::{Instance, preferred};
pub use mirror::Mirror;
