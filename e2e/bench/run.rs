//! What every suite uses: the build, the choice of rows, interleaved rounds, and somewhere to put the results.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use hookway_e2e::{Hookway, Host, Process};

use crate::Options;
use crate::row::Row;

/// One suite's view of the benchmark's options.
pub(crate) struct Run<'a> {
    suite: &'a str,
    options: &'a Options,
}

/// The file in the output directory to which each suite appends its rows.
pub(crate) const ROWS: &str = "rows.jsonl";

impl<'a> Run<'a> {
    pub(crate) fn new(suite: &'a str, options: &'a Options) -> Self {
        Self { suite, options }
    }

    /// Whether any row of this suite whose name starts with `row` was chosen.
    pub(crate) fn wants(&self, row: &str) -> bool {
        let name = format!("{}/{row}", self.suite);
        let only = &self.options.only;
        only.is_empty() || only.iter().any(|chosen| name.starts_with(chosen) || chosen.starts_with(&name))
    }

    pub(crate) fn hookway(&self, host: &Host, flags: &str) -> Hookway {
        let mut command = host.command(self.options.hookway.canonicalize().expect("--hookway is a file"));
        command.env("HOOKWAY_STATE_DIR", format!("{}/state", host.dir())).args(flags.split_whitespace());
        Hookway::spawn(host, &mut command)
    }

    pub(crate) fn konnectivity(&self) -> Option<(&Path, &Path)> {
        self.options.konnectivity_server.as_deref().zip(self.options.konnectivity_agent.as_deref())
    }

    /// Measures each contender once per round, and returns each one's samples. Every round starts with the next
    /// contender, and the first round is only a warm-up.
    pub(crate) fn rounds<C, T>(&self, contenders: &[C], mut measure: impl FnMut(&C) -> T) -> Vec<Vec<T>> {
        let mut samples: Vec<_> = contenders.iter().map(|_| Vec::new()).collect();
        for round in 0..=usize::from(self.options.rounds) {
            for index in (0..contenders.len()).map(|turn| (turn + round) % contenders.len()) {
                let sample = measure(&contenders[index]);
                if round > 0 {
                    samples[index].push(sample);
                }
            }
        }
        samples
    }

    pub(crate) fn record(&self, row: Row) {
        eprintln!("{}", row.line());
        let mut file = File::options().append(true).open(self.options.out.join(ROWS)).unwrap();
        writeln!(file, "{}", serde_json::to_string(&row).unwrap()).unwrap();
    }
}

/// Starts this program on `host` with a subcommand, as the pod or as the swarm of agents.
pub(crate) fn helper(host: &Host, arguments: &str) -> Process {
    spawn(host, std::env::current_exe().unwrap(), arguments)
}

/// Starts `program` on `host`. The arguments are split at spaces.
pub(crate) fn spawn(host: &Host, program: impl AsRef<Path>, arguments: &str) -> Process {
    let name = program.as_ref().file_name().unwrap().display().to_string();
    Process::spawn(&name, host.command(program.as_ref()).args(arguments.split_whitespace()))
}

/// Runs a load generator on another core than its `server`'s. Returns what it printed.
pub(crate) fn load_beside(server: &Process, host: &Host, command: &[&str]) -> String {
    crate::affinity::beside(server.id(), || hookway_e2e::output(host.command(command[0]).args(&command[1..])).unwrap())
}

/// The number after `label` in a load generator's report.
pub(crate) fn number_after(report: &str, label: &str) -> f64 {
    let found = report.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    found.unwrap_or_else(|| panic!("no {label:?} in {report}"))
}
