//! Tests of job scheduling and execution.

use std::cell::RefCell;
use std::rc::Rc;

use http::StatusCode;
use seawall_policy::Time;
use seawall_store::EmbeddedStore;
use seawall_store::redis::{Options, Redis};
use seawall_test_support::redis::Deployment;
use seawall_test_support::wait_until_async;
use tokio::task::{JoinHandle, spawn_local};

use super::history::RunOutcome;
use super::*;

#[tokio::test]
#[ignore = "replaces `seawall keep` when other tests run commands"]
async fn supervisor_entry_point() {
    if std::env::var_os(supervisor::CHANNEL_FD_VARIABLE).is_some() {
        run_supervisor().await.unwrap();
    }
}

fn build_job(settings: &str, directory: &Path) -> Arc<Job> {
    Arc::new(Job::build("test", &toml::from_str(settings).unwrap(), directory, None).unwrap())
}

fn spawn_scheduler(job: &Arc<Job>, redis: Option<&Redis>, directory: &Path) -> JoinHandle<()> {
    let store = Arc::new(EmbeddedStore::open(&directory.join("store")).unwrap());
    spawn_local(job.clone().run_scheduler(redis.cloned(), store, async |_| {
        Err(super::SubrequestError::Refused(seawall_policy::refusal::Refusal::NoRoute))
    }))
}

async fn wait_for_outcome(job: &Job, outcome: RunOutcome) {
    wait_until_async(outcome.label(), async || {
        job.take_finished_runs().iter().any(|run| run.outcome == outcome)
    })
    .await;
}

#[tokio::test(flavor = "local")]
async fn no_tick_runs_twice_while_gateways_restart_and_redis_freezes() {
    let deployment = Deployment::start_standalone();
    let redis = Redis::start(Options::new(deployment.url.parse().unwrap())).unwrap();
    for redis in [Some(&redis), None] {
        let directory = tempfile::tempdir().unwrap();
        let settings = "every = '100ms'\ncommand = ['sh', '-c', 'echo $SEAWALL_TICK >> ticks']";
        let start_gateway =
            || spawn_scheduler(&build_job(settings, directory.path()), redis, directory.path());
        let read_ticks =
            || std::fs::read_to_string(directory.path().join("ticks")).unwrap_or_default();
        let mut fleet = [start_gateway(), start_gateway(), start_gateway()];
        for (round, scheduler) in fleet.iter_mut().enumerate() {
            wait_until_async("ticks run", async || read_ticks().lines().count() > 3 * round + 2)
                .await;
            deployment.servers[0].suspend();
            std::mem::replace(scheduler, start_gateway()).abort();
            tokio::time::sleep(Duration::from_millis(250)).await;
            deployment.servers[0].resume();
        }
        for scheduler in &fleet {
            scheduler.abort();
        }
        let tick_times: Vec<jiff::Timestamp> =
            read_ticks().lines().map(|line| line.parse().unwrap()).collect();
        assert!(tick_times.is_sorted_by(|previous, next| previous < next), "{tick_times:?}");
    }
}

#[tokio::test(flavor = "local")]
async fn slow_run_skips_later_ticks_and_is_killed_at_its_timeout() {
    let directory = tempfile::tempdir().unwrap();
    let job =
        build_job("every = '300ms'\ntimeout = '2s'\ncommand = ['sleep', '600']", directory.path());
    spawn_scheduler(&job, None, directory.path());
    wait_for_outcome(&job, RunOutcome::Skipped).await;
    wait_for_outcome(&job, RunOutcome::TimedOut).await;
}

#[tokio::test(flavor = "local")]
async fn cache_warming_continues_after_a_failure_and_reports_it() {
    let directory = tempfile::tempdir().unwrap();
    let requested_uris = Rc::new(RefCell::new(Vec::new()));
    let job = build_job("every = '1s'\nwarm = ['/a', '/b']", directory.path());
    let store = EmbeddedStore::open(&directory.path().join("store")).unwrap();
    let request_log = requested_uris.clone();
    spawn_local(job.clone().run_scheduler(None, store.into(), async move |subrequest| {
        let JobSubrequest::Warm(request) = subrequest else { panic!("{subrequest:?}") };
        request_log.borrow_mut().push(request.uri().to_string());
        Ok(if request.uri() == "/a" { StatusCode::BAD_GATEWAY } else { StatusCode::OK })
    }));
    wait_for_outcome(&job, RunOutcome::Failed).await;
    assert_eq!(requested_uris.borrow()[..2], ["/a", "/b"]);
}

#[test]
fn daily_cron_fires_once_across_a_dst_transition() {
    let job =
        build_job("cron = '30 2 * * *'\ntime_zone = 'Europe/Paris'\nwarm = '/'", Path::new(""));
    let parse_time = |text: &str| {
        Time::from_nanos(text.parse::<jiff::Timestamp>().unwrap().as_nanosecond() as u64)
    };
    for (now, expected_at, expected_next) in [
        ("2027-03-28T00:00:00Z", "2027-03-27T01:30:00Z", "2027-03-28T01:00:00Z"),
        ("2027-03-28T01:00:01Z", "2027-03-28T01:00:00Z", "2027-03-29T00:30:00Z"),
        ("2027-10-31T01:30:01Z", "2027-10-31T00:30:00Z", "2027-11-01T01:30:00Z"),
    ] {
        let tick = job.schedule.get_tick(parse_time(now));
        assert_eq!(
            (tick.scheduled_at, tick.next_at),
            (parse_time(expected_at), parse_time(expected_next)),
            "{now}"
        );
        assert_eq!(
            tick.may_start(parse_time(now)),
            parse_time(now) - tick.scheduled_at < Duration::from_mins(1)
        );
    }
}

#[test]
fn both_day_fields_must_match_if_either_starts_with_an_asterisk() {
    let wednesday: jiff::Timestamp = "2027-01-06T12:00:00Z".parse().unwrap();
    for (expression, expected_date) in [
        ("0 3 */2 * MON", "2027-01-11"),
        ("0 0 3 */2 * MON", "2027-01-11"),
        // The first 15th that is a Sunday, Wednesday or Saturday.
        ("0 3 15 * */3", "2027-05-15"),
        // Without an asterisk, either field suffices.
        ("0 3 1-31/2 * MON", "2027-01-07"),
        ("0 3 20 * FRI", "2027-01-08"),
        ("0 3 */2 * *", "2027-01-07"),
        ("0 3 * * MON", "2027-01-11"),
    ] {
        let job = build_job(&format!("cron = '{expression}'\nwarm = '/'"), Path::new(""));
        let tick = job.schedule.get_tick(Time::from_nanos(wednesday.as_nanosecond() as u64));
        let next_run = jiff::Timestamp::from_nanosecond(tick.next_at.as_nanos().into()).unwrap();
        assert_eq!(next_run.to_string(), format!("{expected_date}T03:00:00Z"), "{expression}");
    }
}
