//! Groups the subcommands in `store --help` by task. clap itself can only show them as one list.

use clap::Command;

/// The heading of each group, and the first subcommand in it. A group extends to the start of the next,
/// in the order of the enum [`StoreCommand`](crate::commands::StoreCommand).
const GROUPS: [(&str, &str); 6] = [
    ("Test and build commands", "vm"),
    ("Nix expression commands", "eval"),
    ("Inspection commands", "log"),
    ("Store maintenance commands", "add"),
    ("Binary cache commands", "push"),
    ("Setup commands", "doctor"),
];

/// Replaces the help of `command` with a copy in which the section "Commands" is split into [`GROUPS`].
pub(crate) fn group_commands(command: Command) -> Command {
    let help = command.clone().render_help();
    // The plain text and the text with colour codes have the same lines. Headings are looked for in
    // the plain text, and the coloured text is copied to the result.
    let plain = help.to_string();
    let styled = help.ansi().to_string();
    let mut grouped = String::new();
    let mut heading_template = None;
    for (plain_line, styled_line) in plain.lines().zip(styled.lines()) {
        if plain_line == "Commands:" {
            heading_template = Some(styled_line);
            continue;
        }
        let first_word = plain_line.split_whitespace().next();
        if let Some(template) = heading_template
            && let Some((heading, _)) = GROUPS.iter().find(|(_, first)| first_word == Some(*first))
        {
            if !grouped.ends_with("\n\n") {
                grouped.push('\n');
            }
            grouped += &template.replace("Commands", heading);
            grouped.push('\n');
        }
        grouped += styled_line;
        grouped.push('\n');
    }
    command.override_help(grouped)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_group_has_its_heading_and_no_subcommand_is_lost() {
        let command = crate::CommandLine::command();
        let help = group_commands(command.clone()).render_help().to_string();
        for (heading, first) in GROUPS {
            assert!(help.contains(&format!("\n\n{heading}:\n  {first} ")), "{help}");
        }
        for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
            assert!(help.contains(&format!("\n  {} ", subcommand.get_name())), "{help}");
        }
    }
}
