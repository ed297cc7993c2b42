//! Shares and their use, to and from the wire.

use fuseboard_core::link::{Share, Usage};

use crate::v1;

impl From<Share> for v1::Share {
    fn from(Share { seat, serial, fraction, refunded, holders }: Share) -> Self {
        Self { seat, serial, fraction, refunded, holders }
    }
}

impl From<v1::Share> for Share {
    fn from(v1::Share { seat, serial, fraction, refunded, holders }: v1::Share) -> Self {
        let fraction = if fraction > 0.0 { fraction.min(1.0) } else { 0.0 };
        Self { seat, serial, fraction, refunded, holders }
    }
}

impl From<Usage> for v1::Usage {
    fn from(Usage { asked, taken, held, leaving }: Usage) -> Self {
        Self { asked, taken, held: held.map(Into::into), leaving }
    }
}

impl From<v1::Usage> for Usage {
    fn from(v1::Usage { asked, taken, held, leaving }: v1::Usage) -> Self {
        Self { asked, taken, held: held.map(Into::into), leaving }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fraction_that_makes_no_sense_is_brought_into_range() {
        let read = |fraction| Share::from(v1::Share { fraction, ..Default::default() }).fraction;
        assert_eq!([f64::NAN, -1.0, 0.25, f64::INFINITY].map(read), [0.0, 0.0, 0.25, 1.0]);
    }
}
