//! `completions`: a shell's completion script, from the argument definitions.

use clap::{Command, CommandFactory};
use clap_complete::Shell;

use super::{Cli, output};
use crate::error::Result;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell that will load them
    shell: Shell,
}

impl Completions {
    pub fn execute(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut offered(), "stockade", &mut script);
        output::print(&String::from_utf8_lossy(&script))
    }
}

/// The generators would offer hidden commands, and miss that the options of `run` may come first.
fn offered() -> Command {
    let cli = Cli::command();
    let of_run = cli.find_subcommand("run").into_iter().flat_map(Command::get_arguments);
    Command::new("stockade")
        .version(env!("CARGO_PKG_VERSION"))
        .args(of_run.filter(|arg| !arg.is_positional()))
        .subcommands(cli.get_subcommands().filter(|command| !command.is_hide_set()))
}
