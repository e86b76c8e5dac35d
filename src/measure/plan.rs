//! `seawall plan`: computes a capacity plan and the rate limit config for it.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::{Args, value_parser};
use seawall_lab::capacity::CapacityResult;
use seawall_lab::report::{Table, format_number};
use seawall_lab::units;
use seawall_policy::capacity_plan::{
    CapacityPlan, DEPENDENCY_PERCENT, HEADROOM_FACTOR, RATE_LIMIT_PERCENT, SCALE_OUT_PERCENT,
    SharedDependency,
};
use serde_json::{Value, json};

use super::{DependencyCapacity, create_usage_error, split_name_value};

/// A rate uses the smallest unit with at least this count, so rounding down loses at most 10%.
const MIN_COUNT_PER_UNIT: f64 = 10.0;

#[derive(Args)]
#[command(after_help = "Examples:
  seawall plan --peak 200k --knee 1800 --dependency db=100x10 --calls db=3
  seawall plan --peak 200k --from knee.json --zones 3")]
pub(crate) struct PlanArguments {
    /// Peak requests per second of the whole service
    #[arg(long, value_name = "RATE", value_parser = units::parse_rate)]
    peak: f64,
    /// Requests per second that one machine sustains
    #[arg(long, value_name = "RATE", value_parser = units::parse_rate, required_unless_present = "from")]
    knee: Option<f64>,
    /// Read the knee and the dependencies from a result saved by `seawall capacity --save`
    #[arg(long, value_name = "FILE", conflicts_with = "knee")]
    from: Option<PathBuf>,
    /// Number of zones. With two or more, the plan tolerates the failure of any one
    #[arg(long, value_name = "N", default_value = "2", value_parser = value_parser!(u8).range(1..))]
    zones: u8,
    /// A dependency's connection count and calls per second per connection, such as db=100x10
    #[arg(long, value_name = "NAME=NxRATE", value_parser = DependencyCapacity::parse)]
    dependency: Vec<DependencyCapacity>,
    /// Calls to a dependency per request, such as db=3 [default: as measured, or 1]
    #[arg(long, value_name = "NAME=N", value_parser = CallsPerRequest::parse)]
    calls: Vec<CallsPerRequest>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Value of `--calls`.
#[derive(Clone)]
struct CallsPerRequest {
    dependency_name: String,
    count: f64,
}

impl CallsPerRequest {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (dependency_name, count) = split_name_value(text)?;
        Ok(Self { dependency_name, count: units::parse_number(&count)? })
    }
}

struct PlannedDependency {
    spec: DependencyCapacity,
    model: SharedDependency,
}

struct PlanReport {
    peak_rate: f64,
    knee_rate: f64,
    zone_count: u8,
    fleet: CapacityPlan,
    /// In ascending order of the request rate at which each saturates.
    dependencies: Vec<PlannedDependency>,
    /// Notes on the uncertainty of a saved result's knee.
    notes: Vec<String>,
}

pub(crate) fn run(out: &mut impl Write, arguments: PlanArguments) -> anyhow::Result<()> {
    let json = arguments.json;
    let report = PlanReport::new(arguments)?;
    if json {
        writeln!(out, "{}", report.to_json())?;
    } else {
        report.print_text(out)?;
    }
    Ok(())
}

impl PlanReport {
    fn new(arguments: PlanArguments) -> anyhow::Result<Self> {
        let saved_result = arguments.from.as_deref().map(CapacityResult::from_file).transpose()?;
        let knee_rate = arguments
            .knee
            .or(saved_result.as_ref().map(|result| result.knee))
            .ok_or_else(|| create_usage_error("--knee or --from is required"))?;
        // Flags are inserted last, so they override the saved result.
        let mut specs = BTreeMap::new();
        let mut call_counts = BTreeMap::new();
        for load in saved_result.iter().flat_map(|result| &result.dependencies) {
            if let Some(rate) = load.capacity {
                let spec =
                    DependencyCapacity { name: load.name.clone(), connection_count: None, rate };
                specs.insert(load.name.clone(), spec);
            }
            call_counts.insert(load.name.clone(), load.calls_per_request);
        }
        for spec in arguments.dependency {
            specs.insert(spec.name.clone(), spec);
        }
        for CallsPerRequest { dependency_name: name, count } in arguments.calls {
            if !specs.contains_key(&name) {
                return Err(create_usage_error(format!(
                    "--calls {name} requires --dependency {name}=NxRATE"
                )));
            }
            call_counts.insert(name, count);
        }
        let build_dependency = |spec: DependencyCapacity| {
            let calls_per_request = call_counts.get(&spec.name).copied().unwrap_or(1.0);
            let model = SharedDependency { capacity: spec.compute_total_rate(), calls_per_request };
            PlannedDependency { spec, model }
        };
        let mut dependencies: Vec<_> = specs.into_values().map(build_dependency).collect();
        let get_sort_key = |dependency: &PlannedDependency| {
            dependency.model.get_request_limit().unwrap_or(f64::INFINITY)
        };
        dependencies.sort_by(|left, right| get_sort_key(left).total_cmp(&get_sort_key(right)));
        Ok(Self {
            peak_rate: arguments.peak,
            knee_rate,
            zone_count: arguments.zones,
            fleet: CapacityPlan::new(arguments.peak, knee_rate, arguments.zones.into()),
            dependencies,
            notes: saved_result.iter().flat_map(CapacityResult::format_notes).collect(),
        })
    }

    fn to_json(&self) -> Value {
        let dependencies = self.dependencies.iter().map(|PlannedDependency { spec, model }| {
            json!({
                "name": spec.name,
                "limit": to_json_number(model.get_call_limit()),
                "calls_per_request": to_json_number(model.calls_per_request),
                "calls_at_peak": to_json_number(self.peak_rate * model.calls_per_request),
                "gives_out_at": model.get_request_limit().map(to_json_number),
            })
        });
        json!({
            "machines": self.fleet.machine_count,
            "with_failover": self.fleet.total_with_failover,
            "per_zone": self.fleet.machines_per_zone,
            "scale_out_at": to_json_number(self.fleet.scale_out_rate),
            "rate_limit": to_json_number(self.fleet.rate_limit),
            "dependencies": dependencies.collect::<Vec<_>>(),
            "config": self.format_config(),
        })
    }

    fn print_text(&self, out: &mut impl Write) -> io::Result<()> {
        for note in &self.notes {
            writeln!(out, "{note}\n")?;
        }
        writeln!(out, "{}", self.build_entry_table())?;
        if self.zone_count == 1 {
            writeln!(out, "With one zone, the service does not survive the failure of a zone.\n")?;
        }
        if !self.dependencies.is_empty() {
            writeln!(out, "{}", self.build_dependency_table())?;
        }
        for PlannedDependency { spec, model } in &self.dependencies {
            if let Some(rate) = model.get_request_limit().filter(|rate| *rate < self.peak_rate) {
                writeln!(
                    out,
                    "{} saturates at {} requests per second, below the peak. More machines will \
                     not help.\n",
                    spec.name,
                    format_number(rate)
                )?;
            }
        }
        write!(out, "{}", self.format_config())
    }

    fn build_entry_table(&self) -> Table {
        let fleet = &self.fleet;
        let zone_count = self.zone_count;
        let peak = format_number(self.peak_rate);
        let knee = format_number(self.knee_rate);
        let machines = format_number(fleet.machine_count as f64);
        let per_zone = format_number(fleet.machines_per_zone as f64);
        let mut table = Table::new(["Entry load", "formula", "result"]);
        let mut add_row =
            |label, formula, result| table.add_row(label, [formula, format_number(result)]);
        add_row(
            "machines",
            format!("{peak} / {knee} × {}", HEADROOM_FACTOR),
            fleet.machine_count as f64,
        );
        if zone_count > 1 {
            let formula = format!("{machines} / ({zone_count} - 1)");
            add_row("per zone", formula, fleet.machines_per_zone as f64);
            let formula = format!("{per_zone} × {zone_count}");
            add_row("with zone failover", formula, fleet.total_with_failover as f64);
        }
        add_row(
            "scale out at, requests/s each",
            format!("{knee} × {SCALE_OUT_PERCENT}%"),
            fleet.scale_out_rate,
        );
        add_row(
            "rate limit, requests/s each",
            format!("{knee} × {RATE_LIMIT_PERCENT}%"),
            fleet.rate_limit,
        );
        table
    }

    fn build_dependency_table(&self) -> Table {
        let mut table = Table::new([
            "Dependency load",
            "formula",
            "limit, calls/s",
            "calls/request",
            "calls/s at peak",
        ]);
        for PlannedDependency { spec, model } in &self.dependencies {
            let factors = spec.connection_count.into_iter().chain([spec.rate]).map(format_number);
            let formula =
                format!("{} × {DEPENDENCY_PERCENT}%", factors.collect::<Vec<_>>().join(" × "));
            let calls_at_peak = self.peak_rate * model.calls_per_request;
            let values = [model.get_call_limit(), model.calls_per_request, calls_at_peak];
            table.add_row(&spec.name, [formula].into_iter().chain(values.map(format_number)));
        }
        table
    }

    fn format_config(&self) -> String {
        let machine_count = self.fleet.machine_count;
        let machine_rate = self.fleet.rate_limit;
        let mut sections = vec![
            format_rate_limit("machine", "For a gateway in front of one machine", machine_rate),
            format_rate_limit(
                "fleet",
                &format!("For gateways in front of {machine_count}"),
                machine_rate * machine_count as f64,
            ),
        ];
        for PlannedDependency { spec, model } in &self.dependencies {
            if let Some(rate) = model.get_request_limit() {
                let comment = format!("For the routes that call {}", spec.name);
                sections.push(format_rate_limit(&format!("{}-callers", spec.name), &comment, rate));
            }
        }
        sections.join("\n")
    }
}

/// Formats a `[limit.NAME]` config section. `rate` is in requests per second.
fn format_rate_limit(name: &str, comment: &str, rate: f64) -> String {
    let (count, unit) = [(rate, "s"), (rate * 60.0, "m")]
        .into_iter()
        .find(|(count, _)| *count >= MIN_COUNT_PER_UNIT)
        .unwrap_or((rate * 3600.0, "h"));
    let count = count.floor().max(1.0);
    format!("# {comment}: limits = [\"{name}\"]\n[limit.{name}]\nrate = \"{count}/{unit}\"\n")
}

/// Serializes an integral value without a fractional part.
fn to_json_number(value: f64) -> Value {
    if value == value as u64 as f64 { json!(value as u64) } else { json!(value) }
}
