//! Soak tests, which inject faults under load. The test here has three hosts and three workers that run the installed
//! units, and [`plain_route`] compares Hookway with kube-proxy. `make soak` runs both for longer.

mod close_race;
mod cluster;
mod faults;
mod load;
mod many_pods;
mod moves;
mod plain_route;
mod shield;
mod steering;

use std::time::{Duration, Instant};

use hookway_e2e::{eventually, full_test, holds, setting, within};

use self::cluster::{Cluster, Usage};
use self::faults::{Expectation, FAULTS};
use self::load::Load;

#[test]
#[ignore = "needs root, for systemd"]
fn calls_stay_whole_and_recover_through_faults() {
    full_test(|lab| {
        let seconds = setting("LAB_SOAK_SECONDS").unwrap_or(30);
        let seed = setting("LAB_SOAK_SEED").unwrap_or(1);
        let mut faults = chosen(&FAULTS, |(name, ..)| name);
        if faults.is_empty() {
            return println!("the chosen fault belongs to the other soak test");
        }
        let cluster = Cluster::start(lab);
        let mut random = fastrand::Rng::with_seed(seed);

        let (calls, baseline) = Load::run(&cluster, |load| {
            load.wait_until_calls_succeed(Instant::now());
            let started = Instant::now();
            let baseline = cluster.usage();
            for round in (0..).take_while(|_| started.elapsed() < Duration::from_secs(seconds)) {
                if round % faults.len() == 0 {
                    random.shuffle(&mut faults);
                }
                let (name, expectation, inject) = faults[round % faults.len()];
                let target = random.usize(..3);
                let began = Instant::now();
                print!("{:4} s  {name} ({target}): ", started.elapsed().as_secs());
                inject(&cluster, target);
                let healed = Instant::now();
                let recovery = load.wait_until_calls_succeed(healed);
                let failures = load.failures_since(began);
                println!("{} calls failed; all worked {:.1} s after it", failures.len(), recovery.as_secs_f32());

                assert_eq!(load.violations(), [""; 0], "a transfer was wrong, and looked right");
                match expectation {
                    Expectation::NoFailure => assert_eq!(failures, [""; 0], "{name} is planned, and must fail no call"),
                    Expectation::Recovery => {
                        assert!(recovery < Duration::from_secs(10), "calls went on failing: {:?}", failures.last())
                    }
                }
                cluster.assert_state_opened();
                within(15, "no leak", || holds(cluster.usage(), |now| Usage::is_near(now, &baseline, 40)));
            }
            baseline
        });
        let last = eventually("the baseline", || holds(cluster.usage(), |now| Usage::is_near(now, &baseline, 5)));
        println!("seed {seed}: {calls} calls\nat first: {baseline:?}\nat last:  {last:?}");
    });
}

/// Selects the faults of `all` whose names contain `LAB_SOAK_ONLY`. One of the two soak tests must have such a fault.
fn chosen<T>(all: &[T], name: impl Fn(&T) -> &str) -> Vec<&T> {
    let only: String = setting("LAB_SOAK_ONLY").unwrap_or_default();
    let is_known = plain_route::has_event(&only) || FAULTS.iter().any(|(name, ..)| name.contains(&only));
    assert!(is_known, "no fault is called {only:?}");
    all.iter().filter(|one| name(one).contains(&only)).collect()
}
