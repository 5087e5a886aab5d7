//! Every name that a release had is still there. New ones are welcome.

use std::process::Command;

use hookway_e2e::{eventually, holds, output, repository_file, test};

use super::fixtures::Fixtures;
use super::setups::{self, ActiveCluster};
use super::surface::{self, Names};
use super::version::Version;
use crate::support::assert_has;

#[test]
fn no_subcommand_or_flag_is_lost() {
    assert_none_lost("flags", &surface::flags(&Version::current()));
}

#[test]
fn no_variable_or_config_key_is_lost() {
    test(|lab| assert_none_lost("settings", &surface::settings(lab, &Version::current())));
}

#[test]
fn no_exit_code_has_changed() {
    test(|lab| assert_none_lost("exit-codes", &surface::exit_codes(lab, &Version::current())));
}

#[test]
fn no_route_is_lost() {
    test(|lab| assert_none_lost("routes", &surface::routes(lab, &Version::current())));
}

#[test]
fn no_chart_value_is_lost() {
    assert_none_lost("chart-values", &surface::chart_values(&Version::current()));
}

/// `helm upgrade --reuse-values` puts the release's defaults in the place of the new chart's.
#[test]
fn the_chart_renders_with_no_more_than_a_releases_values() {
    test(|lab| {
        let chart = lab.path("chart");
        output(Command::new("cp").args(["-r", &repository_file("deploy/helm/hookway"), &chart])).unwrap();
        for fixtures in Fixtures::all() {
            lab.write("chart/values.yaml", fixtures.text("chart/values.yaml"));
            let everything =
                ["injector", "dns", "gateway", "agent", "relay"].map(|part| format!("--set={part}.enabled=true"));
            let rendered = output(Command::new("helm").args(["template", &chart]).args(everything)).unwrap();
            assert_has(&rendered, "kind: DaemonSet");
        }
    });
}

#[test]
fn no_metric_or_label_is_lost() {
    test(|lab| {
        let version = Version::current();
        let cluster = ActiveCluster::start(lab, &version);
        let tumblr = surface::active_tumblr(lab, &version, &cluster);
        wait_until_none_lost("metrics", || surface::metrics_of_roles(&cluster, &tumblr));
    });
}

#[test]
fn needing_1_34_no_metric_or_label_of_the_relay_is_lost() {
    test(|lab| {
        let (api, worker) = setups::managed_cluster(lab);
        setups::relay_callers(lab, &api);
        let relay = setups::active_relay(&Version::current(), &api, &worker);
        wait_until_none_lost("relay-metrics", || surface::metrics("relay", &relay));
    });
}

#[test]
fn no_json_key_or_annotation_is_lost() {
    test(|lab| {
        let version = Version::current();
        let cluster = ActiveCluster::start(lab, &version);
        wait_until_none_lost("json-keys", || surface::json_keys(&version, &cluster));
    });
}

#[track_caller]
fn assert_none_lost(list: &str, current: &Names) {
    let lost = lost(list, current);
    assert!(lost.is_empty(), "these were released, and are gone:\n{}", lost.join("\n"));
}

/// For names that appear only once a Lease has been written or a check has run.
#[track_caller]
fn wait_until_none_lost(list: &str, current: impl Fn() -> Names) {
    eventually("these names, which were released", || holds(lost(list, &current()), Vec::is_empty));
}

fn lost(list: &str, current: &Names) -> Vec<String> {
    let released: String = Fixtures::all().iter().map(|one| one.text(&format!("names/{list}.txt"))).collect();
    assert!(!released.is_empty(), "the list {list} is empty");
    released.lines().filter(|name| !current.contains(*name)).map(Into::into).collect()
}
