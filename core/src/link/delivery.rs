//! The server's side of acknowledgements: which revision an agent may be sent next.

/// The last revision that one agent was sent, and its answer.
///
/// Only one revision is unanswered at a time, since a diff against a refused one would be wrong.
#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    sent: u64,
    /// `None` until the agent answers.
    accepted: Option<bool>,
}

impl Delivery {
    /// The state after `revision` is sent.
    pub fn sent(revision: u64) -> Self {
        Self { sent: revision, accepted: None }
    }

    /// Takes the agent's answer. Returns false, and ignores it, unless that answer was awaited.
    pub fn acknowledge(&mut self, revision: u64, accepted: bool) -> bool {
        let awaited = self.accepted.is_none() && self.sent == revision;
        if awaited {
            self.accepted = Some(accepted);
        }
        awaited
    }

    /// Whether the agent must be sent `latest` now.
    pub fn is_due(&self, latest: u64) -> bool {
        self.accepted.is_some() && self.sent != latest
    }

    /// The revision that the next may be a diff against.
    pub fn base(&self) -> Option<u64> {
        (self.accepted == Some(true)).then_some(self.sent)
    }
}
