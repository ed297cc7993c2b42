//! The agent, its events and the clock for tests.

use std::collections::HashMap;

use fuseboard_agent::host::{self, HostAgent};
use pyo3::prelude::*;

use crate::call::{Guard, Layer};
use crate::{duration, value_error};

/// A clock for tests. It moves when it is told to, and leaps over the waits for a retry or a token.
#[pyclass(frozen, module = "fuseboard")]
pub(crate) struct ManualClock(host::ManualClock);

#[pymethods]
impl ManualClock {
    #[new]
    fn new() -> Self {
        Self(host::ManualClock::default())
    }

    /// Moves it on by so many seconds.
    fn advance(&self, seconds: f64) -> PyResult<()> {
        duration(seconds).map(|time| self.0.advance(time))
    }

    /// The seconds since it was made.
    #[getter]
    fn elapsed(&self) -> f64 {
        self.0.elapsed().as_secs_f64()
    }
}

#[pyclass(module = "fuseboard._native")]
pub(crate) struct Events(std::sync::Mutex<fuseboard_agent::Events>);

#[pymethods]
impl Events {
    fn take(&mut self) -> Option<HashMap<&'static str, String>> {
        Some(host::next_event(self.0.get_mut().ok()?)?.into_iter().collect())
    }
}

#[pyclass(frozen, weakref, module = "fuseboard._native")]
pub(crate) struct Agent(HostAgent);

#[pymethods]
impl Agent {
    #[new]
    fn new(service: &str, settings: Vec<(String, String)>) -> PyResult<Self> {
        HostAgent::start(service, &settings).map(Self).map_err(value_error)
    }

    #[staticmethod]
    fn local(policies: &str, clock: Option<&ManualClock>) -> PyResult<Self> {
        HostAgent::local(policies, clock.map(|it| it.0.clone())).map(Self).map_err(value_error)
    }

    fn guard(&self, resource: &str) -> PyResult<Guard> {
        self.0.0.guard(resource).map(Guard).map_err(value_error)
    }

    fn layer(
        &self,
        resource: &str,
        grpc: bool,
        serving: bool,
        per_method: bool,
        trust_callers: bool,
        cost_header: Option<String>,
    ) -> PyResult<Layer> {
        let options = host::LayerOptions { grpc, serving, per_method, trust_callers, cost_header };
        host::Layer::new(&self.0.0, resource, options).map(Layer).map_err(value_error)
    }

    fn count_error(&self, resource: &str, error_class: &str) {
        self.0.0.count_error(resource, error_class);
    }

    fn set_defaults(&self, policies: &str) -> PyResult<()> {
        self.0.0.set_defaults(policies).map_err(value_error)
    }

    fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    fn is_connected(&self) -> bool {
        self.0.0.is_connected()
    }

    fn connection_error(&self) -> Option<String> {
        self.0.0.connection_error().map(|error| error.to_string())
    }

    fn revision(&self) -> Option<u64> {
        self.0.0.revision()
    }

    fn events(&self) -> Events {
        Events(self.0.0.events().into())
    }

    fn metrics(&self) -> Vec<(String, host::Headers, f64)> {
        self.0.metrics().into_iter().map(|it| (it.name, it.labels, it.value)).collect()
    }

    fn poll_shutdown(&self) -> bool {
        self.0.poll_shutdown()
    }
}
