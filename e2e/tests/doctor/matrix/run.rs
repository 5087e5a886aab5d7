//! The steps from which the test of each cluster is made. They collect mismatches, which [`Run::finish`] reports.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use hookway_e2e::{Lab, Machine, eventually, holds, output, setting};

use super::case::{ADMINS, Case, EVERYWHERE, Fix, Health, Vantage};
use super::cases::PLAIN;
use super::cluster::Cluster;
use super::fixture::Fixture;
use super::in_parallel;
use super::oracle::{self, Outcome};
use super::report::{Report, Verdict};

/// A cluster with its cases, and what has been found so far.
pub(super) struct Run<'a> {
    pub(super) cluster: Cluster<'a>,
    fixtures: Vec<Fixture<'a>>,
    random: fastrand::Rng,
    /// The hosts, by index, whose kube-proxy rules must follow the pods.
    kube_proxies: Vec<usize>,
    /// The number of verdicts of each kind, by vantage and by whether the real call failed.
    counts: BTreeMap<(Vantage, bool, Verdict), usize>,
    mismatches: Mutex<Vec<String>>,
    started: Instant,
}

/// A state of the cluster, with the real outcome of each case in it, and what the doctor said of it.
pub(super) struct Judged {
    situation: &'static str,
    /// In an outage, the words by which the doctor on the host must name its cause.
    outage: Option<&'static str>,
    outcomes: Vec<Outcome>,
    /// The last report on each case, from each vantage.
    reports: BTreeMap<(Vantage, &'static str), Arc<Report>>,
}

impl<'a> Run<'a> {
    /// Creates `cases` in `cluster`, in an order that `LAB_MATRIX_SEED` decides. `LAB_MATRIX_ONLY` keeps only those
    /// whose names contain it.
    pub(super) fn start(lab: &'a Lab, cluster: Cluster<'a>, mut cases: Vec<Case>) -> Self {
        let started = Instant::now();
        let only: String = setting("LAB_MATRIX_ONLY").unwrap_or_default();
        assert!(super::cases::all().iter().any(|case| case.name.contains(&only)), "no case is called {only:?}");
        cases.retain(|case| case.name == PLAIN || case.name.contains(&only));
        let mut random = fastrand::Rng::with_seed(seed());
        random.shuffle(&mut cases);

        let api = &cluster.apis[0];
        let start = |(case, number)| Fixture::start(lab, case, number, api, &cluster.worker);
        let fixtures: Vec<_> = cases.into_iter().zip(1..).map(start).collect();
        in_parallel(&fixtures, |fixture| fixture.register(api));
        Self {
            cluster,
            fixtures,
            random,
            kube_proxies: Vec::new(),
            counts: BTreeMap::new(),
            mismatches: Mutex::default(),
            started,
        }
    }

    /// Gives a control-plane host a route to the pods, and the rules that kube-proxy would write.
    pub(super) fn start_kube_proxy(&mut self, index: usize) {
        let host = &self.cluster.hosts[index].host;
        host.route_to_pods_of(&self.cluster.worker);
        self.cluster.write_kube_proxy_rules(host, &self.fixtures);
        self.kube_proxies.push(index);
    }

    /// Runs a command that sets the scene.
    #[track_caller]
    pub(super) fn sh(&self, machine: &Machine, script: &str) {
        output(&mut self.cluster.shell_on(machine, script)).unwrap_or_else(|error| panic!("{script}: {error}"));
    }

    /// One of the vantages, as the seed chooses.
    pub(super) fn any_of(&mut self, vantages: &[Vantage]) -> Vantage {
        *self.random.choice(vantages).unwrap()
    }

    /// Judges the doctor from every vantage, while the route to the pods works and only the cases' own faults remain.
    pub(super) fn judge_working(&mut self, situation: &'static str) -> Judged {
        let apis = &self.cluster.apis;
        eventually("the route", || holds(oracle::call(self.plain(), apis), |outcome| *outcome == Outcome::Answered));
        let outcomes = in_parallel(&self.fixtures, |fixture| {
            let has_taken_effect = |outcome: &Outcome| match (fixture.case.health, outcome) {
                (_, Outcome::NotCalled) => !fixture.setup.is_ever_called,
                (Health::Broken, Outcome::Answered) | (Health::Working, Outcome::Failed(_)) => false,
                _ => true,
            };
            eventually(&format!("the case {} to take effect", fixture.case.name), || {
                fixture.recheck_api_service(&apis[0]);
                holds(oracle::call(fixture, apis), has_taken_effect)
            })
        });
        self.judge(Judged { situation, outage: None, outcomes, reports: BTreeMap::new() }, EVERYWHERE)
    }

    /// Judges the doctor from `vantages`, while some API server cannot reach the pods at all. On the host, the
    /// doctor must name `cause`.
    pub(super) fn judge_outage(
        &mut self,
        situation: &'static str,
        cause: &'static str,
        vantages: &[Vantage],
    ) -> Judged {
        let outcomes = eventually("the outage", || {
            let outcomes = in_parallel(&self.fixtures, |fixture| oracle::call(fixture, &self.cluster.apis));
            let has_begun = |(fixture, outcome): (&Fixture, &Outcome)| match outcome {
                Outcome::Answered => fixture.case.name != PLAIN,
                Outcome::NotCalled => !fixture.setup.is_ever_called,
                Outcome::Failed(_) => true,
            };
            holds(outcomes, |outcomes| self.fixtures.iter().zip(outcomes).all(has_begun))
        });
        self.judge(Judged { situation, outage: Some(cause), outcomes, reports: BTreeMap::new() }, vantages)
    }

    /// Checks that `hookway status` on the first host calls no webhook `up` whose failure a gateway can see.
    pub(super) fn judge_status(&self, judged: &Judged) {
        let wrong_lines = || {
            let status = output(&mut self.cluster.shell(Vantage::Host, "hookway status")).unwrap_or_else(|text| text);
            let mut wrong = Vec::new();
            for (fixture, outcome) in self.fixtures.iter().zip(&judged.outcomes) {
                let name = format!("demo/{}:", fixture.case.name);
                let line = status.lines().find(|line| line.contains(&name)).unwrap_or_default();
                let state = line.split_once(": ").map_or("", |(_, state)| state);
                let is_right = if outcome.is_failure() {
                    let is_visible = judged.outage.is_some() || fixture.case.is_seen_by_status;
                    !(is_visible && (state.starts_with("up") || state.starts_with("not checked")))
                } else {
                    // Otherwise a status that never said `up` would pass.
                    fixture.case.name != PLAIN || state.starts_with("up")
                };
                if !is_right {
                    wrong.push(format!("{name} it says {:?}\n    the API server: {outcome:?}", line.trim()));
                }
            }
            holds(wrong, Vec::is_empty)
        };
        for line in soon(wrong_lines).err().unwrap_or_default() {
            self.record(format!("{}, status, {line}", judged.situation));
        }
    }

    /// Pastes on `machine` the first command that the doctor on the host gave for the plain webhook, and checks that
    /// this ends the outage. The later commands are for other machines, or are alternatives.
    pub(super) fn end_outage(&self, judged: &Judged, machine: &Machine) {
        let report = &judged.reports[&(Vantage::Host, PLAIN)];
        self.end_outage_by(judged.situation, report.commands(self.plain()), machine);
    }

    /// Like [`Self::end_outage`], with the fix that the doctor gives on `worker`, which has no kubeconfig for it.
    pub(super) fn end_outage_from(&self, worker: &Machine) {
        let report = Report::of(Vantage::Elsewhere, self.cluster.shell_on(worker, "hookway doctor -o json"));
        assert!(report.has_right_exit_code());
        self.end_outage_by("on the worker", report.first_commands(), worker);
    }

    /// For each case that commands can fix, pastes the first fix that the doctor gave, and checks that calls then work.
    /// The seed chooses the vantage. This comes last, since it removes the faults.
    pub(super) fn fix_cases(&mut self, judged: &Judged) {
        let mut pasted = Vec::new();
        for index in 0..self.fixtures.len() {
            let Some(fix) = self.fixtures[index].case.fix else { continue };
            let vantage = self.any_of(ADMINS);
            let fixture = &self.fixtures[index];
            let script =
                judged.reports[&(vantage, fixture.case.name)].commands(fixture).map(|commands| commands.join("\n"));
            let result = script.and_then(|script| self.paste_for(index, vantage, &script).map(|()| script));
            pasted.push((index, fix, vantage, result));
        }
        for &index in &self.kube_proxies {
            self.cluster.write_kube_proxy_rules(&self.cluster.hosts[index].host, &self.fixtures);
        }
        self.log(&format!("{}: pasted {} fixes", judged.situation, pasted.len()));
        in_parallel(pasted, |(index, fix, vantage, result)| {
            let fixture = &self.fixtures[index];
            if let Err(problem) = result.and_then(|script| wait_for_fix(&self.cluster, fixture, fix, &script)) {
                self.record(format!("{}, {vantage:?}, {}: {problem}", judged.situation, fixture.case.name));
            }
        });
    }

    /// Prints the counts of the verdicts, and fails if there was any mismatch.
    pub(super) fn finish(&self) {
        self.log(&format!("{} cases with the seed {}", self.fixtures.len(), seed()));
        println!("{:10} {:8} {:>8} {:>8} {:>8} {:>8}", "vantage", "the call", "error", "untested", "ok", "absent");
        for &vantage in EVERYWHERE {
            for (has_failed, label) in [(true, "fails"), (false, "works")] {
                let [error, untested, ok, absent] = [Verdict::Error, Verdict::Untested, Verdict::Ok, Verdict::Absent]
                    .map(|verdict| self.counts.get(&(vantage, has_failed, verdict)).unwrap_or(&0));
                println!("{:10} {label:8} {error:8} {untested:8} {ok:8} {absent:8}", format!("{vantage:?}"));
            }
        }
        let mismatches = self.mismatches.lock().unwrap();
        assert!(mismatches.is_empty(), "{} mismatches:\n{}", mismatches.len(), mismatches.join("\n"));
    }

    /// Runs the doctor from all of `vantages` at once, as several people would in an incident.
    fn judge(&mut self, mut judged: Judged, vantages: &[Vantage]) -> Judged {
        let situation = judged.situation;
        self.log(&format!("{situation}: running the doctor from {vantages:?}"));
        for first in in_parallel(vantages, |&vantage| self.doctor(vantage)) {
            let vantage = first.vantage;
            for (index, report) in self.settle(first, &judged) {
                let has_failed = judged.outcomes[index].is_failure();
                *self.counts.entry((vantage, has_failed, report.verdict(&self.fixtures[index]))).or_default() += 1;
                judged.reports.insert((vantage, self.fixtures[index].case.name), report);
            }
        }
        self.log(&format!("{situation}: {} mismatches so far", self.mismatches.lock().unwrap().len()));
        judged
    }

    /// Records the mismatches of one vantage, and returns the last report on each case, by the case's index.
    ///
    /// The doctor's time is fixed, so on a busy machine it leaves more untested. The cases about which it only omits
    /// something are therefore tried again, with less around them. Anything untrue counts in whichever attempt it appears.
    fn settle(&self, first: Report, judged: &Judged) -> BTreeMap<usize, Arc<Report>> {
        let place = format!("{}, {:?}", judged.situation, first.vantage);
        let mut reports = BTreeMap::new();
        let mut open: Vec<_> = (0..self.fixtures.len()).collect();
        let mut report = Arc::new(first);
        for attempt in 1..=ATTEMPTS {
            for error in report.stray_errors(&self.fixtures).into_iter().filter(|_| judged.outage.is_none()) {
                self.record(format!("{place}: a false alarm: {error}"));
            }
            if !report.has_right_exit_code() {
                self.record(format!("{place}: the exit code does not agree with the findings"));
            }
            open.retain(|&index| {
                let fixture = &self.fixtures[index];
                reports.insert(index, report.clone());
                let Some(mismatch) = report.mismatch(fixture, &judged.outcomes[index], judged.outage) else {
                    return false;
                };
                let is_tried_again = mismatch.is_omission && attempt < ATTEMPTS;
                if !is_tried_again {
                    self.record(format!("{place}, {}: {}", fixture.case.name, mismatch.text));
                }
                is_tried_again
            });
            if open.is_empty() {
                break;
            }
            let names: Vec<_> = open.iter().map(|&index| self.fixtures[index].case.name).collect();
            self.log(&format!("{place}: trying {} again: {:.100}", names.len(), names.join(", ")));
            report = Arc::new(self.with_only(&names, || self.doctor(report.vantage)));
        }
        reports
    }

    /// Does `work` while the only admission webhooks are the plain one and those in `names`.
    fn with_only<T>(&self, names: &[&str], work: impl FnOnce() -> T) -> T {
        let api = &self.cluster.apis[0];
        let is_spare = |name| name != PLAIN && !names.contains(&name);
        let spare =
            || self.fixtures.iter().filter(|fixture| fixture.setup.is_admission() && is_spare(fixture.case.name));
        spare().for_each(|fixture| fixture.remove_configuration(api));
        let result = work();
        spare().for_each(|fixture| fixture.add_configuration(api));
        result
    }

    fn doctor(&self, vantage: Vantage) -> Report {
        Report::of(vantage, self.cluster.shell(vantage, "hookway doctor -o json"))
    }

    /// The run cannot go on in an outage, so this panics if the command does not end it.
    fn end_outage_by(&self, situation: &str, commands: Result<Vec<&str>, String>, machine: &Machine) {
        let result = commands.and_then(|commands| {
            self.log(&format!("{situation}: {}", commands[0]));
            paste(commands[0], self.cluster.shell_on(machine, commands[0]))?;
            wait_for_fix(&self.cluster, self.plain(), Fix::Repairs, commands[0])
        });
        if let Err(problem) = result {
            self.record(format!("{situation}, the fix for the outage: {problem}"));
            self.finish();
        }
    }

    /// Runs the fix for the case at `index`, and plays the controllers meanwhile, since a fix can wait for them.
    fn paste_for(&mut self, index: usize, vantage: Vantage, script: &str) -> Result<(), String> {
        let shell = self.cluster.shell(vantage, script);
        thread::scope(|scope| {
            let pasting = scope.spawn(|| paste(script, shell));
            eventually(&format!("`{script}` to end"), || {
                let has_ended = pasting.is_finished();
                self.fixtures[index].reconcile(&self.cluster.apis[0], &self.cluster.worker);
                has_ended.then_some(()).ok_or("it still runs")
            });
            pasting.join().unwrap()
        })
    }

    fn plain(&self) -> &Fixture<'a> {
        self.fixtures.iter().find(|fixture| fixture.case.name == PLAIN).unwrap()
    }

    fn record(&self, mismatch: String) {
        self.mismatches.lock().unwrap().push(mismatch);
    }

    fn log(&self, text: &str) {
        println!("{:4} s  {text}", self.started.elapsed().as_secs());
    }
}

pub(super) fn seed() -> u64 {
    setting("LAB_MATRIX_SEED").unwrap_or(1)
}

fn paste(command: &str, mut shell: Command) -> Result<(), String> {
    output(&mut shell).map(drop).map_err(|error| format!("`{command}` failed: {error:.1000}"))
}

fn wait_for_fix(cluster: &Cluster, fixture: &Fixture, fix: Fix, command: &str) -> Result<(), String> {
    let is_fixed = |outcome: &Outcome| match outcome {
        Outcome::Answered => true,
        Outcome::NotCalled => fix == Fix::Unblocks,
        Outcome::Failed(_) => false,
    };
    let result = soon(|| {
        fixture.recheck_api_service(&cluster.apis[0]);
        holds(oracle::call(fixture, &cluster.apis), is_fixed)
    });
    result.map(drop).map_err(|outcome| format!("after `{command}`\n    the API server: {outcome:?}"))
}

/// Like `eventually`, but returns the last error in place of a panic, so that the run can go on.
fn soon<T, E>(mut attempt: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    let deadline = Instant::now() + Duration::from_secs(45);
    eventually("an answer", || holds(attempt(), |result| result.is_ok() || Instant::now() > deadline).map_err(drop))
}

/// How many times the doctor is run from one vantage before an omission counts.
const ATTEMPTS: usize = 5;
