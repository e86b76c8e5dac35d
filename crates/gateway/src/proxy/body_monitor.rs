//! Periodically checks the streaming bodies of one thread for permits to pause, and for slow
//! clients whose responses must be buffered.
//!
//! A body that is blocked on its client is not polled, so it cannot run a timer of its own.

use std::cell::RefCell;
use std::rc::Weak;

use seawall_policy::response_progress::PAUSE_CHECK_INTERVAL;
use slab::Slab;
use tokio::task::JoinHandle;

use super::streaming_body::StreamingBody;
use crate::util::clock;

/// Invariant: `task` is running whenever `bodies` is not empty.
#[derive(Default)]
struct BodyMonitor {
    bodies: Slab<Weak<RefCell<StreamingBody>>>,
    task: Option<JoinHandle<()>>,
}

thread_local! {
    static MONITOR: RefCell<BodyMonitor> = RefCell::default();
}

/// Returns the key for [`unregister_body`].
pub(super) fn register_body(body: Weak<RefCell<StreamingBody>>) -> usize {
    MONITOR.with_borrow_mut(|monitor| {
        if monitor.task.as_ref().is_none_or(JoinHandle::is_finished) {
            monitor.task = Some(tokio::task::spawn_local(check_bodies()));
        }
        monitor.bodies.insert(body)
    })
}

pub(super) fn unregister_body(key: usize) {
    // The monitor is already destroyed if the thread is exiting.
    _ = MONITOR.try_with(|monitor| monitor.borrow_mut().bodies.try_remove(key));
}

async fn check_bodies() {
    loop {
        tokio::time::sleep(PAUSE_CHECK_INTERVAL).await;
        let now = clock::now();
        let is_empty = MONITOR.with_borrow_mut(|BodyMonitor { bodies, .. }| {
            bodies.retain(|_, body| {
                let Some(body) = body.upgrade() else { return false };
                let is_paused = body.borrow_mut().pause_if_due(now);
                if is_paused {
                    StreamingBody::start_read_ahead(&body);
                }
                !is_paused
            });
            bodies.is_empty()
        });
        if is_empty {
            return;
        }
    }
}
