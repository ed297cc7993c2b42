//! Positions, to and from the wire.

use fuseboard_core::link::Position;

use crate::v1;

impl From<&Position> for v1::Position {
    fn from(position: &Position) -> Self {
        let Position { store_id, epoch, revision, forces, changed_at } = position.clone();
        Self { store_id, epoch, revision, forces, changed_at }
    }
}

impl From<v1::Position> for Position {
    fn from(v1::Position { store_id, epoch, revision, forces, changed_at }: v1::Position) -> Self {
        Self { store_id, epoch, revision, forces, changed_at }
    }
}
