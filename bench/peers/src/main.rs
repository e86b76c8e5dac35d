//! Prints the cost of seawall-tower compared with other libraries or, with `surge`, its goodput
//! under overload.

mod decisions;
mod race;
mod stack;
mod surge;

use std::process::ExitCode;

fn main() -> ExitCode {
    match std::env::args().nth(1).as_deref() {
        None => {
            race::print_header();
            decisions::run_benchmarks();
            stack::run_benchmarks();
        }
        Some("surge") => surge::run_benchmark(),
        Some(_) => {
            eprintln!("usage: seawall-peers [surge]");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}
