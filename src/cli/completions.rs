//! `completions`: a shell's completion script, from the argument definitions.

use clap::{Args, Command, CommandFactory};
use clap_complete::Shell;

use super::run::Launch;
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
    Launch::augment_args(Command::new("stockade"))
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(cli.get_subcommands().filter(|command| !command.is_hide_set()))
}
