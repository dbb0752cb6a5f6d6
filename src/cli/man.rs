//! `man`: the manual pages, from the argument definitions.

use std::fs;
use std::path::{Path, PathBuf};

use clap::{Command, CommandFactory};

use super::save::{save, written};
use super::{Cli, output};
use crate::error::Result;

#[derive(clap::Args)]
pub struct Man {
    /// Write it there instead, with a page for each command
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

impl Man {
    pub fn execute(self) -> Result<()> {
        let mut cli = Cli::command().disable_help_subcommand(true);
        cli.build();
        let Some(dir) = self.dir else {
            let mut text = Vec::new();
            written(page(&cli).render(&mut text), "the page".as_ref())?;
            return output::print(&String::from_utf8_lossy(&text));
        };
        written(fs::create_dir_all(&dir), &dir)?;
        write_all(&cli, &dir)
    }
}

fn page(command: &Command) -> clap_mangen::Man {
    // What follows the help belongs in the description, and not under the heading EXTRA.
    let parts = [command.get_long_about().or(command.get_about()), command.get_after_help()];
    let description: Vec<_> = parts.into_iter().flatten().map(ToString::to_string).collect();
    let command = command.clone().long_about(description.join("\n\n")).after_help(None);
    clap_mangen::Man::new(command).source(concat!("stockade ", env!("CARGO_PKG_VERSION")))
}

fn write_all(command: &Command, dir: &Path) -> Result<()> {
    let page = page(command);
    let path = dir.join(page.get_filename());
    save(&path, true, |out| written(page.render(out), &path))?;
    let mut shown = command.get_subcommands().filter(|inner| !inner.is_hide_set());
    shown.try_for_each(|inner| write_all(inner, dir))
}
