//! `seawall plan`.

use super::{WorkingDirectory, get_counts};

#[test]
fn the_plan_prints_its_results_their_formulas_and_a_config() {
    let directory = WorkingDirectory::new();
    let arguments = "plan --peak 200000 --knee 1800 --dependency db=100x10";
    let plan = directory.run_json(arguments);
    let keys = ["machines", "with_failover", "scale_out_at", "rate_limit"];
    assert_eq!(get_counts(&plan, keys), [167, 334, 1260, 1440]);
    assert_eq!(plan["dependencies"][0]["limit"], 900);
    assert_eq!(directory.run_json(&format!("{arguments} --zones 3"))["with_failover"], 252);
    assert_eq!(directory.run_json(&format!("{arguments} --zones 1"))["with_failover"], 167);

    let text = directory.run_command(&format!("{arguments} --calls db=3")).text;
    assert!(text.contains("200,000 / 1,800 × 1.5") && text.contains("100 × 10 × 90%"), "{text}");
    let config: toml::Table = text[text.find('#').unwrap()..].parse().unwrap();
    let rates = ["machine", "db-callers"].map(|name| config["limit"][name]["rate"].as_str());
    assert_eq!(rates, [Some("1440/s"), Some("300/s")]);
}

#[test]
fn invalid_plan_arguments_are_usage_errors() {
    for flags in ["--knee 0", "--knee nan", "--knee 1 --zones 0", "--knee 1 --calls db=2", ""] {
        assert_eq!(
            WorkingDirectory::new().run_command(&format!("plan --peak 1 {flags}")).exit_code,
            2,
            "{flags}"
        );
    }
}
