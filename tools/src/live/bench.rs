//! `cepctl bench`.

mod client;
mod mads;
mod payload;
mod plan;
mod server;
mod socket;
mod tally;

use self::plan::Plan;
use super::runtime;
use crate::cli::{BenchArgs, Via};

pub(crate) fn run(args: &BenchArgs) -> anyhow::Result<()> {
    let plan = Plan::new(args);
    let measured = match args.link.via {
        Via::Socket => runtime::block_on(socket::measure(args, &plan))?,
        _ => mads::measure(args, &plan)?,
    };
    measured.print(args.json, plan.window)?;
    measured.check()
}
