//! Alerts at run time: `core` says when an incident starts and ends, and this tells the receivers.
//!
//! A namespace's [`Incidents`] hand their news to its [`Outbox`], which stores it and
//! queues it for each receiver. All I/O is in [`AlertSender`], so no receiver can hold up an agent.

mod couriers;
mod incidents;
mod message;
mod outbox;
mod receiver;
mod service;

pub(crate) use couriers::AlertSender;
pub(crate) use incidents::Incidents;
pub(crate) use outbox::Outbox;
pub use receiver::{Receiver, ReceiverError};
pub(crate) use service::AlertsService;
