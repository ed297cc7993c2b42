//! Servers as processes on a real etcd. They need `etcd`, `curl` and `openssl`, and run with
//! `cargo test etcd -- --ignored`.

mod failover;
mod quota;
mod rig;
mod serving;
mod starting;
mod watching;
