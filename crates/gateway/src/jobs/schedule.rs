//! A job's schedule: a fixed interval, or a cron expression with a time zone.

use std::time::Duration;

use jiff::tz::TimeZone;
use seawall_policy::Time;
use seawall_policy::tick::Tick;
use seawall_store::clock;

use crate::config::job as config;
use crate::config::{Diagnostic, SpannedValue};
use crate::util::clock::to_timestamp;

pub(super) enum Schedule {
    Interval(Duration),
    Cron(Box<croner::Cron>, TimeZone),
}

impl Schedule {
    pub(super) fn build(settings: &SpannedValue<config::JobConfig>) -> Result<Self, Diagnostic> {
        match (&settings.cron, settings.every, &settings.time_zone) {
            (None, Some(interval), None) => Ok(Self::Interval(interval.0)),
            (None, Some(_), Some(zone)) => Err(zone.to_diagnostic(
                "`time_zone` does not apply to `every`",
                "remove it, or use `cron`",
            )),
            (Some(cron), None, zone) => {
                let zone = zone.as_ref().map_or(TimeZone::UTC, |zone| zone.0.clone());
                let schedule = Self::Cron(Box::new(cron.0.clone()), zone);
                match schedule.get_tick(clock::read_wall_clock()).next_at {
                    Time::NEVER => Err(cron.to_diagnostic(
                        "this cron expression never matches",
                        "check the day and the month",
                    )),
                    _ => Ok(schedule),
                }
            }
            _ => Err(settings
                .to_diagnostic("a job needs exactly one schedule", "set either `cron` or `every`")),
        }
    }

    /// Returns the latest tick at or before `now`, with the time of the next one.
    pub(super) fn get_tick(&self, now: Time) -> Tick {
        let (cron, zone) = match self {
            Self::Interval(interval) => return Tick::from_interval(now, *interval),
            Self::Cron(cron, zone) => (cron, zone),
        };
        let current_second = Tick::from_interval(now, Duration::from_secs(1)).scheduled_at;
        let current_second = to_timestamp(current_second).to_zoned_datetime(zone.clone());
        let to_time = |occurrence: jiff::ZonedDateTime| {
            u64::try_from(occurrence.timestamp().as_nanosecond()).ok().map(Time::from_nanos)
        };
        Tick {
            scheduled_at: cron
                .find_previous_occurrence(&current_second, true)
                .ok()
                .and_then(to_time)
                .unwrap_or_default(),
            next_at: cron
                .find_next_occurrence(&current_second, false)
                .ok()
                .and_then(to_time)
                .unwrap_or(Time::NEVER),
        }
    }
}
