//! Chooses each attempt's instance: the rotation says which may have it, and tower's balancer takes
//! the less busy of two.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use fuseboard_core::Time;
use fuseboard_core::balance::{Balancer, Endpoint, Pick};
use tower::Service;
use tower::balance::p2c::Balance;
use tower::discover::ServiceList;
use tower::load::Load;

use crate::registry::Discovery;

pub(super) struct Picker {
    discovery: Discovery,
    speaks_tls: bool,
    rotation: Balancer,
    /// The choices for a first attempt, and until when they hold.
    pool: Pool,
    pool_until: Time,
}

impl Picker {
    pub(super) fn new(mut discovery: Discovery, speaks_tls: bool) -> Self {
        discovery.known.mark_changed();
        let (rotation, pool) = (Balancer::default(), Pool::new(Vec::new()));
        Self { discovery, speaks_tls, rotation, pool, pool_until: Time::ZERO }
    }

    /// An instance that has not been `tried`, or failing that one that has.
    pub(super) fn pick(&mut self, tried: &[Endpoint], now: Time) -> Option<Pick> {
        self.catch_up(now);
        loop {
            if now >= self.pool_until {
                self.pool = Pool::new(self.rotation.candidates(&[], now));
                self.pool_until = self.rotation.next_ejection_end(now);
            }
            let mut endpoint = self.pool.pick()?;
            if tried.contains(&endpoint) {
                endpoint =
                    Pool::new(self.rotation.candidates(tried, now)).pick().unwrap_or(endpoint);
            }
            match self.rotation.admit(&endpoint, now) {
                Some(pick) => return Some(pick),
                None => self.pool_until = Time::ZERO,
            }
        }
    }

    fn catch_up(&mut self, now: Time) {
        if self.discovery.known.has_changed().unwrap_or(false) {
            let all = self.discovery.known.borrow_and_update().clone().unwrap_or_default();
            let callable = all.iter().filter(|instance| self.speaks_tls || !instance.is_tls());
            self.rotation.set(callable, self.discovery.agent().directory.zone.as_deref(), now);
            self.pool_until = Time::ZERO;
        }
    }
}

/// Its services are always ready and answer with themselves, so it needs no task and no queue.
struct Pool(Balance<ServiceList<Vec<Choice>>, ()>);

impl Pool {
    fn new(endpoints: Vec<Endpoint>) -> Self {
        Self(Balance::new(ServiceList::new(endpoints.into_iter().map(Choice).collect())))
    }

    fn pick(&mut self) -> Option<Endpoint> {
        let cx = &mut Context::from_waker(Waker::noop());
        let Poll::Ready(Ok(())) = self.0.poll_ready(cx) else { return None };
        let Poll::Ready(Ok(endpoint)) = pin!(self.0.call(())).poll(cx) else { return None };
        Some(endpoint)
    }
}

struct Choice(Endpoint);

impl Load for Choice {
    type Metric = usize;

    fn load(&self) -> usize {
        self.0.in_flight()
    }
}

impl Service<()> for Choice {
    type Response = Endpoint;
    type Error = Infallible;
    type Future = Ready<Result<Endpoint, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (): ()) -> Self::Future {
        ready(Ok(self.0.clone()))
    }
}
