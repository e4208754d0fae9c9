//! Background tasks that end when the manager stops being the leader.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures::FutureExt;
use tokio::{
    sync::{Notify, watch},
    task::AbortHandle,
};
use tokio_util::sync::{CancellationToken, DropGuard};

#[derive(Clone, Default)]
pub struct Tasks {
    stop: CancellationToken,
    /// The name of an essential task that has ended.
    ended: watch::Sender<Option<String>>,
    /// Has every cache list its kind again.
    pub list_again: Arc<Notify>,
}

impl Tasks {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(task)).abort_handle()
    }

    /// For a task that must run for ever, such as a watch. Without it the manager would go on, and never learn more.
    pub fn spawn_essential(&self, name: String, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        let ended = self.ended.clone();
        self.spawn(AssertUnwindSafe(task).catch_unwind().map(move |_| drop(ended.send_replace(Some(name)))))
    }

    /// Waits until an essential task returns or panics, and returns its name.
    pub async fn failure(&self) -> String {
        let mut ended = self.ended.subscribe();
        ended.wait_for(Option::is_some).await.ok().and_then(|name| name.clone()).unwrap_or_default()
    }

    /// Dropping the result cancels every task.
    pub fn cancel_on_drop(&self) -> DropGuard {
        self.stop.clone().drop_guard()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_essential_task_that_panics_is_named_and_one_that_is_aborted_is_not() {
        let tasks = Tasks::default();
        tasks.spawn_essential("aborted".into(), std::future::pending()).abort();
        tokio::task::yield_now().await;
        assert_eq!(tasks.failure().now_or_never(), None);
        tasks.spawn_essential("the watch".into(), async { panic!("for the test") });
        assert_eq!(tasks.failure().await, "the watch");
    }
}
