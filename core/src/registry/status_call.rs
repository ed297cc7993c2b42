//! What a call on Eureka's status route changes. Instances and operators both use that route, and
//! an instance must never change what an operator decided.

use super::{Instance, Override};

/// The `who` of an override that was set through the status route on a server without tokens.
pub const ANONYMOUS: &str = "Eureka API";

/// Who calls the status route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatusCaller {
    /// It has the role `agent`, or the server has no tokens and the request has the form that
    /// client libraries send.
    Instance,
    /// It has the role `operator` or `admin`.
    Operator,
    /// The server has no tokens, and the request has any other form.
    Anonymous,
}

/// What a call on the status route may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatusEffect {
    /// The status that the instance reports.
    Report,
    /// The override.
    Override,
    /// Nothing, since an operator's override is in the way.
    Refuse,
}

impl StatusCaller {
    /// What its call does to this instance.
    pub fn effect(self, instance: &Instance) -> StatusEffect {
        let by_operator = |word: &Override| word.who != ANONYMOUS;
        match (self, instance.status_override.as_deref().map(by_operator)) {
            (Self::Instance, _) => StatusEffect::Report,
            (Self::Anonymous, Some(true)) => StatusEffect::Refuse,
            (Self::Operator | Self::Anonymous, _) => StatusEffect::Override,
        }
    }
}
