//! Background tasks that end when the manager stops being the leader.

use tokio::task::AbortHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

#[derive(Clone, Default)]
pub struct Tasks(CancellationToken);

impl Tasks {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task)).abort_handle()
    }

    /// Dropping the result cancels every task.
    pub fn cancel_on_drop(&self) -> DropGuard {
        self.0.clone().drop_guard()
    }
}
