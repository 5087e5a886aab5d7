//! Faults under load, on three hosts and three workers that run the installed units. [`plain_route`] is a second arm,
//! which compares Hookway with kube-proxy. `make soak` runs both for longer.

mod endings;
mod faults;
mod load;
mod plain_route;
mod world;

use std::time::{Duration, Instant};

use hookway_e2e::{eventually, full_test, holds, setting, within};

use self::faults::{FAULTS, Promise};
use self::load::Load;
use self::world::{Usage, World};

#[test]
#[ignore = "needs root, for systemd"]
fn calls_stay_whole_and_recover_through_faults() {
    full_test(|lab| {
        let (seconds, seed) = (setting("LAB_SOAK_SECONDS").unwrap_or(30), setting("LAB_SOAK_SEED").unwrap_or(1));
        let mut faults = chosen(&FAULTS, |(name, ..)| name);
        if faults.is_empty() {
            return println!("the chosen fault is not one of this arm's");
        }
        let (world, mut random) = (World::start(lab), fastrand::Rng::with_seed(seed));

        let (calls, baseline) = Load::run(&world, |load| {
            load.wait_until_calm(Instant::now());
            let (started, baseline) = (Instant::now(), world.usage());
            for round in (0..).take_while(|_| started.elapsed() < Duration::from_secs(seconds)) {
                if round % faults.len() == 0 {
                    random.shuffle(&mut faults);
                }
                let ((name, promise, inflict), target, began) =
                    (faults[round % faults.len()], random.usize(..3), Instant::now());
                print!("{:4} s  {name} ({target}): ", started.elapsed().as_secs());
                inflict(&world, target);
                let healed = Instant::now();
                let recovery = load.wait_until_calm(healed);
                let failures = load.failures_since(began);
                println!("{} calls failed; all worked {:.1} s after it", failures.len(), recovery.as_secs_f32());

                assert_eq!(load.violations(), [""; 0], "a transfer was wrong, and looked right");
                match promise {
                    Promise::NoFailure => assert_eq!(failures, [""; 0], "{name} is planned, and must fail no call"),
                    Promise::Recovery => {
                        assert!(recovery < Duration::from_secs(10), "calls went on failing: {:?}", failures.last())
                    }
                }
                world.assert_state_opened();
                within(15, "no leak", || holds(world.usage(), |now| Usage::is_near(now, &baseline, 40)));
            }
            baseline
        });
        let last = eventually("the baseline", || holds(world.usage(), |now| Usage::is_near(now, &baseline, 5)));
        println!("seed {seed}: {calls} calls\nat first: {baseline:?}\nat last:  {last:?}");
    });
}

/// Those of `all` whose names contain `LAB_SOAK_ONLY`, which one of the two arms must have.
fn chosen<T>(all: &[T], name: impl Fn(&T) -> &str) -> Vec<&T> {
    let only: String = setting("LAB_SOAK_ONLY").unwrap_or_default();
    let is_known = plain_route::has_event(&only) || FAULTS.iter().any(|(name, ..)| name.contains(&only));
    assert!(is_known, "no fault is called {only:?}");
    all.iter().filter(|one| name(one).contains(&only)).collect()
}
