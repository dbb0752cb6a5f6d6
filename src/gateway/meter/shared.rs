//! A budget that several runs share. Their total is in a file, to which each adds what it spends.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::plan::budget::Shared;
use crate::receipt::Limit;
use crate::receipt::usage::round_usd;

/// Tokens and dollars.
pub type Spent = (u64, f64);

/// Replaces one run's part in the total, and returns the total.
pub fn change(budget: &Shared, from: Spent, to: Spent) -> io::Result<Spent> {
    let file = File::options().read(true).write(true).open(&budget.file)?;
    file.lock()?;
    // An empty file reads as nothing spent.
    let mut numbers = [[0; 8]; 2];
    file.read_at(numbers.as_flattened_mut(), 0)?;
    let tokens = u64::from_le_bytes(numbers[0]).saturating_sub(from.0).saturating_add(to.0);
    let usd = round_usd(f64::from_le_bytes(numbers[1]) - from.1 + to.1);
    file.write_all_at([tokens.to_le_bytes(), usd.to_le_bytes()].as_flattened(), 0)?;
    Ok((tokens, usd))
}

/// The limit that this total has passed, and how.
pub fn breach(budget: &Shared, (tokens, usd): Spent) -> Option<(Limit, String)> {
    if let Some(limit) = budget.max_tokens
        && tokens > limit
    {
        let why = format!("the batch used {tokens} tokens, over its limit of {limit}");
        return Some((Limit::Tokens, why));
    }
    let limit = budget.max_cost_usd.filter(|limit| usd > *limit)?;
    Some((Limit::Cost, format!("the batch spent ${usd}, over its limit of ${limit}")))
}
