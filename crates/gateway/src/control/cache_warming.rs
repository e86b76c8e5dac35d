//! Fetches the URLs in `cache.warm` at a limited rate.

use crate::proxy::subrequest;
use crate::proxy::subrequest::SubrequestKind;
use crate::runtime_config::cache_warmer::CacheWarmer;
use crate::state::worker_context::WorkerContextCache;
use http::Request;
use http::Uri;
use std::rc::Rc;
use std::sync::Arc;

/// Returns whether the response had a status below 400.
async fn warm_url(context_cache: &WorkerContextCache, url: &Uri) -> bool {
    let Ok(request) = Request::get(url).body(String::new()) else { return false };
    let result =
        subrequest::run_subrequest(context_cache.get_context(), request, SubrequestKind::Warm)
            .await;
    result.is_ok_and(|status| status.as_u16() < 400)
}

impl CacheWarmer {
    /// Requests the URLs sequentially, at low priority. A fresh entry causes no upstream request.
    pub(crate) async fn run(self: Arc<Self>, context_cache: Rc<WorkerContextCache>) {
        let mut failure_count = 0;
        for url in &self.urls {
            let (is_warmed, ()) = tokio::join!(
                warm_url(&context_cache, url),
                tokio::time::sleep(self.request_interval)
            );
            failure_count += usize::from(!is_warmed);
        }
        tracing::info!(
            "cache: warmed {} of {} URLs",
            self.urls.len() - failure_count,
            self.urls.len()
        );
    }
}
