//! What an agent holds from its servers, across streams.

use super::{Forces, Position, Response};

/// An agent's position, and that of the server which it last joined.
#[derive(Debug, Default)]
pub struct Session {
    /// The last state that the agent followed.
    held: Option<(Position, Forces)>,
    server: (Position, Forces),
    keeping: bool,
}

impl Session {
    /// The session of an agent that starts from its cache.
    pub fn resume(position: Position, [added, held]: [Forces; 2]) -> Self {
        Self { held: Some((position, held)), server: (Position::default(), added), keeping: true }
    }

    /// The last state that the agent followed.
    pub fn held(&self) -> Option<&Position> {
        self.held.as_ref().map(|(position, _)| position)
    }

    /// Begins a stream. Unless the response is to refuse, pass its snapshot to [`Self::hear`].
    pub fn open(&mut self, server: Position) -> Response {
        let response = self.held().map_or(Response::Follow, |held| held.response(&server));
        if response != Response::Refuse {
            (self.server, self.keeping) = ((server, Forces::default()), response == Response::Keep);
        }
        response
    }

    /// Takes the server's latest revision or forces, and when they last changed.
    pub fn hear(&mut self, revision: Option<u64>, forces: Option<Forces>, changed_at: u64) {
        let (position, known) = &mut self.server;
        if let Some(forces) = forces {
            (position.forces, *known) = (forces.0.len() as u32, forces);
        }
        position.revision = revision.unwrap_or(position.revision);
        position.changed_at = changed_at;
        self.keeping &= position.revision == 0;
        if !self.keeping {
            self.held = Some(self.server.clone());
        }
    }

    /// Whether the agent keeps its policies, because the server's store has none yet.
    pub fn is_keeping(&self) -> bool {
        self.keeping
    }

    /// The forces to obey, the stronger first: those of a new store while the agent keeps its own,
    /// and its own.
    pub fn forces(&self) -> [Forces; 2] {
        let added = if self.keeping { self.server.1.clone() } else { Forces::default() };
        [added, self.held.as_ref().map(|(_, forces)| forces.clone()).unwrap_or_default()]
    }
}
