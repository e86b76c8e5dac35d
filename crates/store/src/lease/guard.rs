//! The guard of an acquired lease, and the task that renews and releases it.

use seawall_policy::Time;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::backend::LeaseOperation;
use super::{Lease, LeaseError};

/// The lease expired, or the store refused to renew it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the lease was lost")]
pub struct Lost;

/// An acquired lease. It is renewed in the background, and `Drop` releases it.
///
/// Invariant: once [`is_held`](Self::is_held) returns `false`, it never returns `true` again.
#[derive(Debug)]
pub struct LeaseGuard {
    token: u64,
    /// `None` once the lease is lost. The channel closes when the lease has been released.
    deadline_receiver: watch::Receiver<Option<Instant>>,
    /// Dropping this makes the renewal task release the lease.
    release_sender: oneshot::Sender<()>,
}

impl LeaseGuard {
    /// Returns the guard, and the task that renews the lease and finally releases it.
    pub(super) fn create_with_renewal_task(
        lease: Lease,
        owner: u128,
        fencing_token: u64,
        sent_at: Instant,
    ) -> (Self, impl Future<Output = ()>) {
        let deadline = RenewalSchedule::new(&lease, sent_at).deadline;
        let (deadline_sender, deadline_receiver) = watch::channel(Some(deadline));
        let (release_sender, mut release_receiver) = oneshot::channel();
        let renewal_task = async move {
            tokio::select! {
                _ = &mut release_receiver => {}
                () = renew_until_lost(&lease, owner, sent_at, &deadline_sender) => {
                    deadline_sender.send_replace(None);
                    // Only the holder knows when its work has stopped, so the release waits for it.
                    _ = release_receiver.await;
                }
            }
            // If the release fails, the lease expires after its TTL.
            _ = lease.apply_operation(owner, LeaseOperation::Release).await;
        };
        (Self { token: fencing_token, deadline_receiver, release_sender }, renewal_task)
    }

    /// Returns the fencing token, which is greater than that of every previous holder.
    pub fn fencing_token(&self) -> u64 {
        self.token
    }

    /// Returns the time by which the holder must have stopped, unless the lease is renewed first.
    pub fn get_deadline(&self) -> Result<Instant, Lost> {
        self.deadline_receiver.borrow().filter(|&deadline| Instant::now() < deadline).ok_or(Lost)
    }

    /// Checks the deadline against the local clock, so it is correct right after a process pause.
    pub fn is_held(&self) -> bool {
        self.get_deadline().is_ok()
    }

    /// Waits until the deadline is later than `previous_deadline`, or the lease is lost.
    pub async fn wait_for_renewal(&self, previous_deadline: Instant) -> Result<Instant, Lost> {
        let mut receiver = self.deadline_receiver.clone();
        let deadline_changed = async {
            receiver.wait_for(|deadline| *deadline != Some(previous_deadline)).await.is_ok()
        };
        match timeout_at(previous_deadline, deadline_changed).await {
            Ok(false) => Err(Lost),
            _ => self.get_deadline(),
        }
    }

    /// Polls `future` while the lease is held, and never after it is lost.
    pub async fn run_while_held<T>(&self, future: impl Future<Output = T>) -> Result<T, Lost> {
        let mut future = std::pin::pin!(future);
        // After a process pause, `future` may be woken before the timer fires.
        let mut guarded_future = std::future::poll_fn(|cx| match self.is_held() {
            true => future.as_mut().poll(cx).map(Ok),
            false => Err(Lost).into(),
        });
        let mut deadline = self.get_deadline()?;
        loop {
            tokio::select! {
                result = &mut guarded_future => return result,
                new_deadline = self.wait_for_renewal(deadline) => deadline = new_deadline?,
            }
        }
    }

    /// Releases the lease as `Drop` does, and waits until the store has responded or failed.
    pub async fn release(self) {
        let Self { mut deadline_receiver, release_sender, .. } = self;
        drop(release_sender);
        while deadline_receiver.changed().await.is_ok() {}
    }
}

struct RenewalSchedule {
    renew_at: Instant,
    deadline: Instant,
}

impl RenewalSchedule {
    /// `sent_at` is when the last successful operation was sent.
    fn new(lease: &Lease, sent_at: Instant) -> Self {
        let origin = Time::default();
        Self {
            renew_at: sent_at + (lease.timing.get_renewal_time(origin) - origin),
            deadline: sent_at + (lease.timing.get_stop_deadline(origin) - origin),
        }
    }
}

async fn renew_until_lost(
    lease: &Lease,
    owner: u128,
    sent_at: Instant,
    deadline_sender: &watch::Sender<Option<Instant>>,
) {
    let mut schedule = RenewalSchedule::new(lease, sent_at);
    loop {
        sleep_until(schedule.renew_at).await;
        let sent_at = Instant::now();
        match timeout_at(schedule.deadline, lease.apply_operation(owner, LeaseOperation::Renew))
            .await
        {
            Ok(Ok(_)) => {
                // Checked under the channel's lock, so that no reader sees the lease expire and
                // then become valid again.
                let is_extended = deadline_sender.send_if_modified(|deadline| {
                    let is_before_deadline = Instant::now() < schedule.deadline;
                    schedule = RenewalSchedule::new(lease, sent_at);
                    *deadline = is_before_deadline.then_some(schedule.deadline);
                    is_before_deadline
                });
                if !is_extended {
                    return;
                }
            }
            Ok(Err(LeaseError::Denied(_))) | Err(_) => return,
            Ok(Err(_)) if Instant::now() >= schedule.deadline => return,
            Ok(Err(_)) => sleep(lease.timing.get_retry_interval()).await,
        }
    }
}
