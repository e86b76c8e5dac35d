//! A per-thread queue that batches the flushes of buffered streams.
//!
//! Consecutive sends are cheaper than sends interleaved with other work: each side's code stays in
//! the CPU cache, and a peer on the same host is woken once. No timer is involved, so a thread with
//! a single ready task sends immediately.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};

use tokio::task::coop::unconstrained;

use crate::buffered_stream::BufferedStreamState;

/// Bounds the delay of the first queued stream on a busy thread.
const MAX_QUEUED_STREAMS: usize = 128;

thread_local! {
    /// The flush task owns the queue, so the queue is dropped with the runtime. A thread must run
    /// only one runtime at a time.
    static FLUSH_QUEUE: RefCell<Weak<RefCell<FlushQueue>>> = const { RefCell::new(Weak::new()) };
}

#[derive(Default)]
struct FlushQueue {
    /// Weak references, so that a stream that is dropped while queued sends nothing.
    streams: Vec<Weak<RefCell<BufferedStreamState>>>,
    /// The flush task's waker, or `None` while that task is scheduled.
    task_waker: Option<Waker>,
}

/// Queues `stream` for flushing. A woken task is scheduled behind all ready tasks, so the flush
/// task runs after they have queued their streams too.
pub(crate) fn enqueue_flush(stream: Weak<RefCell<BufferedStreamState>>) {
    let queue = FLUSH_QUEUE.with_borrow(Weak::upgrade).unwrap_or_else(spawn_flush_task);
    let mut queue = queue.borrow_mut();
    queue.streams.push(stream);
    if queue.streams.len() >= MAX_QUEUED_STREAMS {
        queue.flush();
    } else if let Some(waker) = queue.task_waker.take() {
        waker.wake();
    }
}

fn spawn_flush_task() -> Rc<RefCell<FlushQueue>> {
    let queue = Rc::<RefCell<FlushQueue>>::default();
    FLUSH_QUEUE.set(Rc::downgrade(&queue));
    let task_queue = queue.clone();
    tokio::task::spawn_local(poll_fn(move |cx| {
        let mut queue = task_queue.borrow_mut();
        queue.flush();
        queue.task_waker = Some(cx.waker().clone());
        Poll::<()>::Pending
    }));
    queue
}

impl FlushQueue {
    /// These writes belong to other tasks, so they are exempt from the running task's cooperative
    /// scheduling budget.
    fn flush(&mut self) {
        let streams = self.streams.drain(..).filter_map(|stream| stream.upgrade());
        let flush = async {
            for stream in streams {
                stream.borrow_mut().flush_deferred();
            }
        };
        let _ = pin!(unconstrained(flush)).poll(&mut Context::from_waker(Waker::noop()));
    }
}
