//! Sends a long list in pieces, so that a client which stops reading cannot keep it in memory.
//!
//! hyper neither polls nor drops a body while its client is not reading. So a task holds the list
//! and keeps the time, and the connection only ever holds copies of a few pieces.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::stream;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

const PIECE_BYTES: usize = 64 << 10;
const NEXT_PIECE_WITHIN: Duration = Duration::from_secs(10);
/// Less than a delta looks back, so that a client's next delta holds all that its list lacks.
const WHOLE_WITHIN: Duration = Duration::from_secs(120);

/// If the client is too slow, the body ends in an error and `disconnect` is cancelled.
pub(super) fn body(list: Arc<Bytes>, disconnect: Option<CancellationToken>) -> Body {
    let length = list.len();
    if length <= PIECE_BYTES {
        return Bytes::clone(&list).into();
    }
    let (sender, pieces) = mpsc::channel(1);
    tokio::spawn(async move {
        let send = async move {
            for piece in list.chunks(PIECE_BYTES) {
                let sent = sender.send(Bytes::copy_from_slice(piece));
                if timeout(NEXT_PIECE_WITHIN, sent).await?.is_err() {
                    break;
                }
            }
            drop(list);
            timeout(NEXT_PIECE_WITHIN, sender.closed()).await
        };
        if timeout(WHOLE_WITHIN, send).await.flatten().is_err() {
            tracing::info!(bytes = length, "cut off a Eureka client that read a list too slowly");
            disconnect.inspect(CancellationToken::cancel);
        }
    });
    Body::from_stream(stream::try_unfold((pieces, length), |(mut pieces, left)| async move {
        if left == 0 {
            return io::Result::Ok(None);
        }
        let piece: Bytes = pieces.recv().await.ok_or(io::ErrorKind::TimedOut)?;
        let left = left - piece.len();
        Ok(Some((piece, (pieces, left))))
    }))
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    /// Reads a list of 20 pieces with this pause before each, and says whether all of it came.
    async fn read(pause: Duration) -> bool {
        let (list, disconnect) = (Arc::new(vec![7; 20 * PIECE_BYTES].into()), Default::default());
        let mut body = body(Arc::clone(&list), Some(CancellationToken::clone(&disconnect)));
        let mut bytes = 0;
        let whole = loop {
            tokio::time::sleep(pause).await;
            match body.frame().await {
                Some(Ok(frame)) => bytes += frame.into_data().unwrap().len(),
                end => break end.is_none(),
            }
        };
        assert_eq!((bytes == list.len(), disconnect.is_cancelled()), (whole, !whole));
        assert_eq!(Arc::strong_count(&list), 1);
        whole
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_stalls_or_trickles_is_cut_off_and_a_steady_one_is_not() {
        assert!(read(Duration::from_secs(1)).await);
        assert!(!read(Duration::from_secs(9)).await);
        assert!(!read(Duration::from_secs(11)).await);
    }

    #[tokio::test(start_paused = true)]
    async fn the_list_is_freed_though_the_body_is_never_polled() {
        let list = Arc::new(vec![7; 20 * PIECE_BYTES].into());
        let _body = body(Arc::clone(&list), None);
        tokio::time::sleep(2 * NEXT_PIECE_WITHIN).await;
        assert_eq!(Arc::strong_count(&list), 1);
    }
}
