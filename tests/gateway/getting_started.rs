//! Getting started: `--help`, `init`, and the commands in the documentation.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::support::{
    ChildGuard, GatewayFixture, ProcessGroupGuard, allocate_address, build_seawall_command,
    capture_stdout, configure_process_group,
};

fn read_shell_blocks(page: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(page).unwrap();
    text.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap().into()).collect()
}

fn get_docs_directory() -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("docs")
}

#[test]
fn tutorial_runs_in_an_empty_directory() {
    let fixture = GatewayFixture::new();
    let upstream_address = allocate_address();
    let script = read_shell_blocks(&get_docs_directory().join("tutorial.md"))
        .concat()
        .replace(
            "seawall init",
            &format!("seawall init --listen {} --admin {}", fixture.address, fixture.admin_address),
        )
        .replace(
            "3000 --bind 127.0.0.1",
            &format!("{} --bind {}", upstream_address.port(), upstream_address.ip()),
        )
        .replace("127.0.0.1:3000", &upstream_address.to_string())
        .replace("127.0.0.1:8080", &fixture.address.to_string());
    let binary_directory = Path::new(env!("CARGO_BIN_EXE_seawall")).parent().unwrap();
    let mut shell = Command::new("bash");
    shell
        .args(["-ec", &format!("exec > ../transcript 2>&1\n{script}")])
        .env("XDG_STATE_HOME", fixture.resolve_path("state"));
    shell
        .env("PATH", format!("{}:{}", binary_directory.display(), std::env::var("PATH").unwrap()))
        .env("no_proxy", "*");
    std::fs::create_dir(fixture.resolve_path("empty")).unwrap();
    let mut shell = ProcessGroupGuard {
        leader: ChildGuard::spawn(
            configure_process_group(&mut shell).current_dir(fixture.resolve_path("empty")),
        ),
    };
    let status = shell.leader.child.wait().unwrap();
    let transcript = std::fs::read_to_string(fixture.resolve_path("transcript")).unwrap();
    assert!(status.success(), "{transcript}");
    for expected in ["#code=", "seawall-degraded: fixed", "single-endpoint"] {
        assert!(transcript.contains(expected), "{transcript}");
    }
}

/// Panics if the arguments in `line` are invalid. `--help` is appended, so the command does not
/// run.
fn assert_arguments_parse(line: &str) {
    let command = line.split([';', '|', '>', '#', '&', ')']).next().unwrap().trim_end_matches('\\');
    let (arguments, _) = command.split_once(" -- ").unwrap_or((command, ""));
    capture_stdout(Command::new("bash").args([
        "-c",
        &format!("$0 {arguments} --help"),
        env!("CARGO_BIN_EXE_seawall"),
    ]));
}

#[test]
fn every_command_in_the_docs_and_help_text_parses() {
    let extract_commands = |text: &str| {
        text.lines()
            .filter_map(|line| line.trim().trim_start_matches("source <(").strip_prefix("seawall "))
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    for page in std::fs::read_dir(get_docs_directory())
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
    {
        for line in extract_commands(&read_shell_blocks(&page).concat()) {
            assert_arguments_parse(&line);
        }
    }
    let mut pending_subcommands = vec![Vec::new()];
    while let Some(subcommand) = pending_subcommands.pop() {
        let help = capture_stdout(build_seawall_command().args(&subcommand).arg("--help"));
        let examples =
            extract_commands(help.split_once("\nExample").map_or("", |(_, section)| section));
        assert!(!examples.is_empty(), "{subcommand:?} has no example");
        for line in &examples {
            assert_arguments_parse(line);
        }
        let command_lines = help
            .split_once("Commands:\n")
            .map_or("", |(_, section)| section)
            .lines()
            .take_while(|line| !line.is_empty());
        let names = command_lines
            .filter_map(|line| line.split_whitespace().next())
            .filter(|&name| name != "help");
        pending_subcommands
            .extend(names.map(|name| [&subcommand[..], &[name.to_owned()]].concat()));
    }
}

#[test]
fn init_does_not_overwrite_and_its_suggestions_are_valid() {
    let fixture = GatewayFixture::new();
    let run_init = || {
        build_seawall_command()
            .args(["init", "https://app.example.com", "-c"])
            .arg(fixture.resolve_path("new.toml"))
            .output()
            .unwrap()
    };
    assert!(run_init().status.success() && !run_init().status.success());
    let generated_config = std::fs::read_to_string(fixture.resolve_path("new.toml")).unwrap();
    let is_suggestion = |line: &&str| line.contains(" = ") || line.starts_with("[[");
    let lines: Vec<_> = generated_config
        .lines()
        .map(|line| line.strip_prefix("# ").filter(is_suggestion).unwrap_or(line))
        .collect();
    std::fs::write(fixture.resolve_path("all.toml"), lines.join("\n")).unwrap();
    assert!(
        capture_stdout(
            build_seawall_command()
                .args(["check", "--strict", "-c"])
                .arg(fixture.resolve_path("all.toml"))
        )
        .contains("3 routes")
    );
}

#[test]
fn completions_and_man_pages_cover_subcommands_and_a_closed_pipe_is_not_an_error() {
    let fixture = GatewayFixture::new();
    assert!(
        capture_stdout(build_seawall_command().args(["completions", "bash"])).contains("undrain")
    );
    capture_stdout(build_seawall_command().arg("man").arg(fixture.resolve_path("man")));
    assert!(fixture.resolve_path("man/seawall-ctl-degrade.1").exists());
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let result = build_seawall_command()
        .args(["completions", "zsh"])
        .stdout(writer)
        .stderr(Stdio::piped())
        .output()
        .unwrap();
    assert!(result.status.success() && result.stderr.is_empty());
}
