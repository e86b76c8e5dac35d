//! Detects lost writes: writes numbered records during a drill, and reads them back afterwards.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::{Method, StatusCode};
use seawall_wire::{Pool, RequestHead};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use super::DRILL_HEADER;
use crate::scenario::{HttpMethod, deserialize_rate};
use crate::{Headers, LoadTarget, Protocol, Roots, Url};

const ID_PLACEHOLDER: &str = "{n}";
/// Writes per second.
const DEFAULT_RATE: f64 = 10.0;
const MAX_RECORD_COUNT: f64 = 1e6;
const MAX_BODY_BYTES: usize = 1 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const READ_CONCURRENCY: usize = 4;

/// Verification ends after this long without progress, which allows for replication lag.
const READ_IDLE_TIMEOUT: Duration = Duration::from_secs(3);
const READ_RETRY_BACKOFF: Duration = Duration::from_millis(200);

/// The `writes` table of a drill file.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct WriteCheckConfig {
    pub url: Url,
    #[serde(default, deserialize_with = "deserialize_rate")]
    rate: Option<f64>,
    method: Option<HttpMethod>,
    body: Option<String>,
    #[serde(default)]
    headers: Headers,
    /// URL from which a record is read. Defaults to `url`.
    read: Option<Url>,
}

impl WriteCheckConfig {
    pub(super) fn get_rate(&self) -> f64 {
        self.rate.unwrap_or(DEFAULT_RATE)
    }

    fn get_read_url(&self) -> &Url {
        self.read.as_ref().unwrap_or(&self.url)
    }

    pub(super) fn validate(&self, drill_duration: Duration) -> anyhow::Result<()> {
        let url = self.get_read_url();
        ensure!(
            url.query.iter().chain([&url.path]).any(|part| part.contains(ID_PLACEHOLDER)),
            "writes: `url` or `read` must contain {ID_PLACEHOLDER}, the placeholder for the \
             record ID"
        );
        let write_rate = self.get_rate();
        let record_count = write_rate * drill_duration.as_secs_f64();
        ensure!(
            write_rate <= 1000.0 && record_count <= MAX_RECORD_COUNT,
            "writes: `rate` is {write_rate}/s, for {record_count:.0} records; the limits are \
             1000/s and one million records"
        );
        Ok(())
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct WriteCounts {
    pub succeeded: u64,
    pub failed: u64,
}

pub(super) struct VerificationResult {
    pub acknowledged_count: usize,
    /// Number of acknowledged writes that could not be read back.
    pub lost_count: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum ReadResult {
    Found,
    Missing,
    /// No response, or a status other than 2xx and 404.
    Failed,
}

pub(super) struct WriteVerifier {
    config: WriteCheckConfig,
    run_id: String,
    write_pool: Rc<Pool>,
    read_pool: Rc<Pool>,
    acknowledged_ids: RefCell<Vec<u64>>,
    /// Results since the counts were last taken.
    pub(super) counts: Cell<WriteCounts>,
}

impl WriteVerifier {
    pub(super) async fn new(config: &WriteCheckConfig, run_id: &str) -> anyhow::Result<Rc<Self>> {
        let create_pool = async |url: &Url| {
            let resolved = LoadTarget::resolve(url.clone(), Protocol::Http1, Roots::System).await;
            anyhow::Ok(Pool::new(resolved.context("writes")?.connect_target))
        };
        Ok(Rc::new(Self {
            write_pool: create_pool(&config.url).await?,
            read_pool: create_pool(config.get_read_url()).await?,
            config: config.clone(),
            run_id: run_id.into(),
            acknowledged_ids: RefCell::default(),
            counts: Cell::default(),
        }))
    }

    /// Writes at a constant rate until `stop_flag` is set, then waits for the pending responses.
    pub(super) async fn write_records(self: Rc<Self>, stop_flag: watch::Receiver<bool>) {
        let mut ticker = interval(Duration::from_secs_f64(1.0 / self.config.get_rate()));
        ticker.set_missed_tick_behavior(MissedTickBehavior::Skip);
        // IDs start at the current time, so that a previous run's record cannot mask a lost write.
        let mut record_id = jiff::Timestamp::now().as_microsecond().unsigned_abs();
        let mut tasks = JoinSet::new();
        let mut stopped = std::pin::pin!(super::wait_for_flag(stop_flag));
        loop {
            tokio::select! {
                () = &mut stopped => break,
                _ = ticker.tick() => record_id += 1,
            }
            tasks.spawn_local(self.clone().write_record(record_id));
            while tasks.try_join_next().is_some() {}
        }
        tasks.join_all().await;
    }

    async fn write_record(self: Rc<Self>, record_id: u64) {
        let WriteCheckConfig { url, method, body, .. } = &self.config;
        let method = method.as_ref().map_or(&Method::PUT, |method| &method.0);
        let template = body.as_deref().unwrap_or(ID_PLACEHOLDER);
        let body = template.replace(ID_PLACEHOLDER, &record_id.to_string());
        let response =
            self.send_request(&self.write_pool, method, url, record_id, Some(body)).await;
        let mut counts = self.counts.get();
        if response.is_some_and(|(status, _)| status.is_success()) {
            self.acknowledged_ids.borrow_mut().push(record_id);
            counts.succeeded += 1;
        } else {
            counts.failed += 1;
        }
        self.counts.set(counts);
    }

    /// Reads back every acknowledged record.
    pub(super) async fn verify_records(self: &Rc<Self>) -> VerificationResult {
        let missing_ids = Rc::new(RefCell::new(VecDeque::from(self.acknowledged_ids.take())));
        let acknowledged_count = missing_ids.borrow().len();
        let last_progress_at = Rc::new(Cell::new(Instant::now()));
        // Each record is requested at least once, unless the service stops responding.
        let unrequested_count = Rc::new(Cell::new(acknowledged_count));
        let mut tasks = JoinSet::new();
        for _ in 0..READ_CONCURRENCY {
            let verifier = self.clone();
            let missing_ids = missing_ids.clone();
            let last_progress_at = last_progress_at.clone();
            let unrequested_count = unrequested_count.clone();
            tasks.spawn_local(async move {
                while last_progress_at.get().elapsed() < READ_IDLE_TIMEOUT {
                    let Some(record_id) = missing_ids.borrow_mut().pop_front() else { break };
                    let is_first_attempt = unrequested_count.get() > 0;
                    unrequested_count.set(unrequested_count.get().saturating_sub(1));
                    let result = verifier.read_record(record_id).await;
                    if result != ReadResult::Found {
                        missing_ids.borrow_mut().push_back(record_id);
                    }
                    let made_progress = match result {
                        ReadResult::Found => true,
                        ReadResult::Missing => is_first_attempt,
                        ReadResult::Failed => false,
                    };
                    if made_progress {
                        last_progress_at.set(Instant::now());
                    } else {
                        sleep(READ_RETRY_BACKOFF).await;
                    }
                }
            });
        }
        tasks.join_all().await;
        let lost_count = missing_ids.take().len();
        VerificationResult { acknowledged_count, lost_count }
    }

    async fn read_record(&self, record_id: u64) -> ReadResult {
        let url = self.config.get_read_url();
        let response = self.send_request(&self.read_pool, &Method::GET, url, record_id, None).await;
        let Some((status, body)) = response else { return ReadResult::Failed };
        let contains_id = String::from_utf8_lossy(&body).contains(&record_id.to_string());
        if status.is_success() && contains_id {
            ReadResult::Found
        } else if status.is_success() || status == StatusCode::NOT_FOUND {
            ReadResult::Missing
        } else {
            ReadResult::Failed
        }
    }

    async fn send_request(
        &self,
        pool: &Rc<Pool>,
        method: &Method,
        url: &Url,
        record_id: u64,
        body: Option<String>,
    ) -> Option<(StatusCode, Bytes)> {
        let expand = |template: &String| template.replace(ID_PLACEHOLDER, &record_id.to_string());
        let path = expand(&url.path);
        let query = url.query.as_ref().map(expand);
        let request_head = RequestHead {
            query: query.as_deref(),
            host: self.config.headers.get_host(),
            headers: &self.config.headers.0,
            extra_headers: &[(DRILL_HEADER, self.run_id.as_bytes())],
            ..RequestHead::new(method, &path)
        };
        let request = async {
            let (response_head, body) = pool
                .send_buffered(&request_head, body.map(String::into_bytes))
                .await
                .ok()?
                .into_parts();
            Some((response_head.status, body.read_to_bytes(MAX_BODY_BYTES).await.ok()?))
        };
        timeout(REQUEST_TIMEOUT, request).await.ok()?
    }
}
