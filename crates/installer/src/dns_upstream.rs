//! Removing the key `dns-upstream` that the release b101926 wrote to the configuration file.
//!
//! That release copied the host's nameservers to the key, where they go stale. Without the key, Hookway follows them.

use std::path::Path;

use hookway_base::yaml;

use crate::journal::Undo;
use crate::machine::Machine;
use crate::paths::CONFIG;

/// Returns `config` without its `dns-upstream`, if the journal proves that an installer wrote that value. Where the
/// operator may have chosen the value, it stays, and they are told how to remove it.
pub(crate) fn without_copied_nameservers(machine: &Machine, config: String) -> String {
    if !has_key_in_installers_form(&config) {
        return config;
    }
    let recorded = machine.journal.undo.get(Path::new(CONFIG));
    if is_key_unedited(&config, |text| recorded == Some(&Undo::remove_if_holding(text.as_bytes()))) {
        machine.announce_step(format_args!("remove {KEY} from {CONFIG}, to follow this host's nameservers"));
        return without_key(&config);
    }
    machine.say(format_args!(
        "{CONFIG} has been edited, so its {KEY} is kept. If you did not choose those nameservers, delete the key and \
         restart Hookway, which then follows this host's own as they change."
    ));
    config
}

fn has_key_in_installers_form(config: &str) -> bool {
    let mut from_key = config.lines().skip_while(|line| !is_key_line(line));
    from_key.nth(1).is_some_and(|line| line.starts_with("- \""))
}

/// Whether `config` begins with the text that an installer wrote, and what was added since leaves the key as it was.
fn is_key_unedited(config: &str, is_installers_text: impl Fn(&str) -> bool) -> bool {
    let value = |text: &str| yaml::parse(text).ok()?.first()?.get(KEY).cloned();
    let mut beginnings = config.match_indices('\n').take(MAX_WRITTEN_LINES).map(|(end, _)| &config[..=end]);
    let written = beginnings.find(|text| is_installers_text(text)).and_then(value);
    written.is_some() && written == value(config)
}

fn without_key(config: &str) -> String {
    let mut lines = config.split_inclusive('\n');
    let before: String = lines.by_ref().take_while(|line| !is_key_line(line)).collect();
    let after: String = lines.skip_while(|line| line.starts_with("- ")).collect();
    before + &after
}

fn is_key_line(line: &str) -> bool {
    line.trim_end().strip_suffix(':') == Some(KEY)
}

const KEY: &str = "dns-upstream";
/// More lines than any installer writes.
const MAX_WRITTEN_LINES: usize = 300;

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASED: &str = include_str!("../../../e2e/fixtures/b101926/install/after/etc/hookway/config.yaml");
    const COPY: &str = "dns-upstream:\n- \"10.0.0.2\"\n";

    /// What an upgrade makes of the file `current`, on a host where an installer wrote `written`.
    fn upgraded(written: &str, current: &str) -> String {
        let root = tempfile::tempdir().unwrap();
        let mut machine = Machine::open(Some(root.path()), false).unwrap();
        machine.write_editable(CONFIG, written).unwrap();
        without_copied_nameservers(&machine, current.into())
    }

    #[test]
    fn the_installers_copy_goes_and_every_other_line_stays() {
        let with_capture_last = RELEASED.replace("capture: webhooks\n", "") + "capture: all\n";
        for written in [RELEASED, &with_capture_last] {
            for added in ["", "# mine\nlog-format: json", "dns-allow:\n- \"10.0.0.0/8\"\n"] {
                assert_eq!(upgraded(written, &format!("{written}{added}")), written.replace(COPY, "") + added);
            }
        }
    }

    #[test]
    fn nameservers_that_the_operator_may_have_chosen_stay() {
        for current in [
            RELEASED.replace("10.0.0.2", "10.0.0.3"),
            format!("{RELEASED}- \"10.0.0.3\"\n"),
            format!("{RELEASED}# ours\n- corp.example=10.0.0.3\n"),
            RELEASED.replace('\n', "\r\n"),
        ] {
            assert_eq!(upgraded(RELEASED, &current), current);
        }
    }

    #[test]
    fn a_key_that_the_operator_added_stays() {
        assert_eq!(upgraded(&RELEASED.replace(COPY, ""), RELEASED), RELEASED);
    }
}
