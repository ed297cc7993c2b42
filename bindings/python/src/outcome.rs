//! What a result counts as.

use fuseboard_agent::host::Failure;
use pyo3::prelude::*;

use crate::{duration, value_error};

/// What a result counts as. A classifier gives one for each attempt.
#[pyclass(frozen, eq, module = "fuseboard")]
#[derive(PartialEq)]
pub(crate) struct Outcome(pub(crate) fuseboard_agent::Outcome);

#[pymethods]
impl Outcome {
    /// The resource works. Also right for an error that is the caller's own mistake.
    #[staticmethod]
    fn success() -> Self {
        Self(fuseboard_agent::Outcome::success())
    }

    /// An error of this class. The policy says whether the class is recorded and retried.
    #[staticmethod]
    fn failure(error_class: String) -> Self {
        Self(fuseboard_agent::Outcome::failure(error_class))
    }

    /// The result says nothing about the resource.
    #[staticmethod]
    fn ignored() -> Self {
        Self(fuseboard_agent::Outcome::ignored())
    }

    /// The same, from a resource that asked not to be called again for so many seconds.
    fn retry_after(&self, seconds: f64) -> PyResult<Self> {
        Ok(Self(self.0.clone().retry_after(duration(seconds)?)))
    }

    /// The same, for an attempt that must not be retried.
    fn no_retry(&self) -> Self {
        Self(self.0.clone().no_retry())
    }

    /// The same, for an attempt that really cost so many tokens.
    fn cost(&self, tokens: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(self.0.clone().cost(cost(tokens)?)))
    }

    #[staticmethod]
    fn _of_failure(kind: &str, os_error: Option<i32>) -> PyResult<Self> {
        Ok(Self(failure(kind, os_error)?.outcome()))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

pub(crate) fn failure(kind: &str, os_error: Option<i32>) -> PyResult<Failure> {
    Ok(kind.parse::<Failure>().map_err(value_error)?.with_os_error(os_error))
}

/// One too large to count is more than any limit.
pub(crate) fn cost(tokens: &Bound<'_, PyAny>) -> PyResult<u32> {
    match tokens.extract::<i128>()? {
        ..0 => Err(value_error("a cost cannot be negative")),
        tokens => Ok(tokens.try_into().unwrap_or(u32::MAX)),
    }
}
