//! `make bench`: Hookway beside its peers. Each suite runs in a lab of its own.
//! docs/reference/performance.md has the method.

#![allow(clippy::unwrap_used, reason = "a measurement that went wrong must stop the run")]

mod affinity;
mod agents;
mod api;
mod capture;
mod client;
mod dns;
mod idle;
mod injector;
mod peers;
mod plot;
mod pod;
mod proxy;
mod row;
mod run;
mod scale;
mod swarm;
mod timing;
mod usage;
mod wan;
mod write;

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::{env, fs};

use clap::{Parser, Subcommand};
use hookway_e2e::Lab;

use crate::row::Row;
use crate::run::Run;

#[derive(Parser)]
struct Options {
    /// The build to measure
    #[arg(long)]
    hookway: PathBuf,
    /// Suites such as `dns`, or rows such as `tunnel/bulk`. None is all
    #[arg(long, value_delimiter = ',', num_args = 0..)]
    only: Vec<String>,
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u8).range(1..=25))]
    rounds: u8,
    /// The directory for the table, the plot and each round's figures
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// Konnectivity's proxy-server
    #[arg(long, requires = "konnectivity_agent")]
    konnectivity_server: Option<PathBuf>,
    /// Konnectivity's proxy-agent
    #[arg(long, requires = "konnectivity_server")]
    konnectivity_agent: Option<PathBuf>,
    #[arg(long, hide = true)]
    suite: Option<String>,
}

/// What this program does when a suite starts it on a worker.
#[derive(Parser)]
struct Helper {
    #[command(subcommand)]
    part: Part,
}

#[derive(Subcommand)]
enum Part {
    Pod,
    Swarm(swarm::Options),
}

fn main() -> ExitCode {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    match Helper::try_parse().map(|helper| helper.part) {
        Ok(Part::Pod) => return runtime().block_on(pod::serve()),
        Ok(Part::Swarm(options)) => return tokio::runtime::Runtime::new().unwrap().block_on(swarm::run(options)),
        Err(_) => {}
    }
    let options = Options::parse();
    match SUITES.iter().find(|(name, _)| Some(*name) == options.suite.as_deref()) {
        Some((name, suite)) => hookway_e2e::program(|lab| suite(lab, &Run::new(name, &options))),
        None => run_suites(&options),
    }
}

fn run_suites(options: &Options) -> ExitCode {
    fs::create_dir_all(&options.out).unwrap();
    fs::write(options.out.join(run::ROWS), "").unwrap();
    let mut failed = Vec::new();
    for (name, _) in SUITES.iter().filter(|(name, _)| Run::new(name, options).wants("")) {
        eprintln!("Measuring {name}");
        let mut suite = Command::new(env::current_exe().unwrap());
        if !suite.args(env::args_os().skip(1)).args(["--suite", name]).status().unwrap().success() {
            failed.push(*name);
        }
    }
    let rows = fs::read_to_string(options.out.join(run::ROWS)).unwrap();
    let rows: Vec<Row> = rows.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let table = row::table(&rows);
    fs::write(options.out.join("table.md"), &table).unwrap();
    fs::write(options.out.join("performance.svg"), plot::svg(&rows)).unwrap();
    println!("\n{table}");
    for miss in rows.iter().filter_map(Row::missed_target) {
        println!("Target missed. {miss}");
    }
    match (failed.is_empty(), rows.is_empty()) {
        (true, false) => return ExitCode::SUCCESS,
        (true, true) => eprintln!("No row was chosen. The suites are {}.", SUITES.map(|(name, _)| name).join(", ")),
        (false, _) => eprintln!("These did not finish: {}.", failed.join(", ")),
    }
    ExitCode::FAILURE
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

type Suite = fn(&Lab, &Run);

const SUITES: [(&str, Suite); 12] = [
    ("tunnel", proxy::tunnel),
    ("wan", wan::measure),
    ("timing", timing::measure),
    ("direct", proxy::direct),
    ("dns", dns::small),
    ("dns-cache", dns::cached),
    ("scale", scale::measure),
    ("capture", capture::measure),
    ("injector", injector::measure),
    ("write", write::measure),
    ("idle", idle::measure),
    ("agents", agents::measure),
];
