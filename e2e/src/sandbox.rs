//! Runs the current test or program again, inside new namespaces that isolate it from the machine.

use std::io::Read;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;
use std::{env, thread};

use crate::lab::Lab;
use crate::programs::{self, Tier};

/// Runs `body` in a new lab. Call it once, as the whole of a `#[test]`.
pub fn test(body: impl FnOnce(&Lab)) {
    run_test(Tier::Light, body);
}

/// Runs `body` in a new lab of the full tier, which needs root. Mark the test `#[ignore]`, so that it runs only when it
/// is asked for.
pub fn full_test(body: impl FnOnce(&Lab)) {
    run_test(Tier::Full, body);
}

fn run_test(tier: Tier, body: impl FnOnce(&Lab)) {
    if env::var_os(INSIDE).is_some() {
        body(&enter(tier));
        return println!("{FINISHED}");
    }
    let name = thread::current().name().expect("the test harness names each thread after its test").to_owned();
    let mut command = sandboxed(tier).unwrap_or_else(|problem| panic!("{problem}"));
    command.args(["--exact", &name, "--nocapture", "--include-ignored"]).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let _lifeline = child.stdin.take();
    let output = child.wait_with_output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{printed}");
    assert!(output.status.success() && printed.contains(FINISHED), "the test failed inside its lab");
}

/// Runs `body` in a new lab, as the whole of a `main`.
pub fn program(body: impl FnOnce(&Lab)) -> ExitCode {
    if env::var_os(INSIDE).is_some() {
        body(&enter(Tier::Demo));
        return ExitCode::SUCCESS;
    }
    let mut child = match sandboxed(Tier::Demo) {
        Ok(mut command) => command.args(env::args_os().skip(1)).spawn().unwrap(),
        Err(problem) => {
            eprintln!("{problem}");
            return ExitCode::FAILURE;
        }
    };
    let _lifeline = child.stdin.take();
    if child.wait().unwrap().success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Reads the variable `name`, which must start with `LAB_`. No other variable reaches the inside of a lab.
pub fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} cannot be {text:?}")))
}

/// The command that runs this executable again in new namespaces, with the programs of `tier` on its PATH.
fn sandboxed(tier: Tier) -> Result<Command, String> {
    if tier == Tier::Full && !nix::unistd::geteuid().is_root() {
        return Err("the full tier runs real containers, which needs root".into());
    }
    let path = programs::search_path(tier)?;
    let unshare = || {
        let mut command = Command::new("unshare");
        if !nix::unistd::geteuid().is_root() {
            command.args(["--user", "--map-root-user"]);
        }
        command.args(["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]);
        // A proxy variable or a KUBECONFIG from outside would lead out of the lab.
        command.env_clear().env("PATH", &path).env(INSIDE, "1");
        command.envs(env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("LAB_")));
        command
    };
    crate::output(unshare().arg("true")).map_err(|error| {
        format!(
            "cannot make namespaces ({error}). Run as root, or allow user namespaces; \
             on Ubuntu: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"
        )
    })?;
    let mut command = unshare();
    command.arg(env::current_exe().map_err(|error| error.to_string())?).stdin(Stdio::piped());
    Ok(command)
}

/// Sets up the lab from the inside. This is the first process of its PID namespace, so when it exits, the kernel ends
/// all the others.
fn enter(tier: Tier) -> Lab {
    assert_eq!(std::process::id(), 1, "{INSIDE} is for the lab's own use");
    // Standard input closes when the process outside dies, however it dies.
    thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(1);
    });
    thread::spawn(move || {
        let usual = if tier == Tier::Full { FULL_TIER_TIME_LIMIT } else { TIME_LIMIT };
        let restarts = Duration::from_secs(10) * setting("LAB_RESTARTS").unwrap_or(0);
        let limit = usual + Duration::from_secs(setting("LAB_SOAK_SECONDS").unwrap_or(0)) + restarts;
        thread::sleep(limit);
        eprintln!("the lab was still running after {limit:?}");
        crate::lab::print_logs();
        std::process::exit(1);
    });
    Lab::new()
}

/// The variable that tells the process that it is already inside its namespaces.
pub(crate) const INSIDE: &str = "INSIDE_HOOKWAY_LAB";
/// What a test prints at its end. The test harness would otherwise report success for a name that matches no test.
const FINISHED: &str = "the lab's test ran to its end";
const TIME_LIMIT: Duration = Duration::from_secs(300);
/// The test with kubeadm takes minutes even on an idle machine.
const FULL_TIER_TIME_LIMIT: Duration = Duration::from_secs(600);
