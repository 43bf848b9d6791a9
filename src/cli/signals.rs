//! Signals that ask us to stop. None of them rolls anything back.

/// Resolves on SIGINT, SIGTERM or SIGHUP. It listens from the call on, so a signal that comes
/// before the first poll is not lost.
#[cfg(unix)]
pub fn stop() -> impl Future<Output = ()> {
    use futures::{FutureExt, future};
    use tokio::signal::unix::{SignalKind, signal};

    let kinds = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ];
    let mut signals: Vec<_> = kinds
        .into_iter()
        .filter_map(|kind| signal(kind).ok())
        .collect();
    async move {
        let arrivals = signals
            .iter_mut()
            .map(|it| it.recv().map(drop).boxed_local());
        future::select_all(arrivals.chain([future::pending().boxed_local()])).await;
    }
}

#[cfg(not(unix))]
pub async fn stop() {
    if tokio::signal::ctrl_c().await.is_err() {
        std::future::pending::<()>().await;
    }
}
