//! A future with a deadline, whose timer is created lazily.

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use seawall_policy::Time;
use seawall_store::clock;
use tokio::time::{Sleep, sleep_until};

pin_project! {
    /// Resolves to `None` at the deadline. A future that is ready at the first poll creates no
    /// timer.
    pub(crate) struct DeadlineFuture<F> {
        #[pin]
        future: F,
        #[pin]
        timer: Option<Sleep>,
        deadline: Time,
    }
}

impl<F> DeadlineFuture<F> {
    pub(super) fn new(deadline: Time, future: F) -> Self {
        Self { future, timer: None, deadline }
    }
}

impl<F: Future> Future for DeadlineFuture<F> {
    type Output = Option<F::Output>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Poll::Ready(output) = this.future.poll(cx) {
            return Poll::Ready(Some(output));
        }
        if this.timer.is_none() && *this.deadline != Time::NEVER {
            this.timer.set(Some(sleep_until(clock::to_instant(*this.deadline))));
        }
        // The timer must fire even if the inner future exhausts the task's cooperative budget.
        let Some(timer) = this.timer.as_pin_mut() else { return Poll::Pending };
        std::pin::pin!(tokio::task::coop::unconstrained(timer)).poll(cx).map(|()| None)
    }
}
