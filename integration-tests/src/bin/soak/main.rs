//! The soak test: guests are started, resized, trimmed, paused and killed at random under
//! `ebb host`.

mod guests;
mod operations;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use clap::Parser;
use ebb_cgroup::Own;
use ebb_integration_tests::lab::{Lab, host};
use ebb_integration_tests::{TIMEOUT, linux};

/// Does random things to guests that check their every page, and then looks for leaks.
#[derive(Parser)]
#[command(bin_name = "integration-tests/run soak")]
struct Args {
    /// For how long
    #[arg(long, default_value = "30m", value_parser = ebb_units::parse_time)]
    time: Duration,

    /// The same seed makes the same choices, as far as the guests keep the same pace [default: the
    /// time]
    #[arg(long)]
    seed: Option<u64>,

    /// Run on this machine, under a cgroup that is delegated to you; "." is the present one
    /// [default: in the lab host]
    #[arg(long, value_name = "PARENT")]
    cgroup: Option<PathBuf>,

    /// Run only built-in guests
    #[arg(long)]
    no_linux: bool,
}

fn run_in_lab(args: &Args, seed: u64) -> ExitCode {
    let mut lab = Lab::default();
    lab.root.add_program("/bin/soak", &std::env::current_exe().unwrap());
    if !args.no_linux {
        linux::provide(&mut lab);
    }
    let mut shell = lab.start();
    shell.run(&format!("{}; {}", host::ADD_SWAP, host::ADD_CGROUP));
    let seconds = args.time.as_secs();
    let no_linux = if args.no_linux { "--no-linux" } else { "" };
    let ended = shell.follow(
        &format!("soak --time {seconds} --seed {seed} --cgroup guests {no_linux}"),
        3 * TIMEOUT,
    );
    print!("{}", ended.stdout);
    ExitCode::from(u8::from(ended.status != Some(0)))
}

fn main() -> ExitCode {
    let args = Args::parse();
    let seed = args.seed.unwrap_or_else(|| SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs());
    let Some(parent) = &args.cgroup else { return run_in_lab(&args, seed) };
    match Own::enter(parent, &format!("soak-{}", std::process::id())) {
        Ok(own) => {
            eprintln!("Soaking with the seed {seed}");
            println!("{}", operations::run(own.cgroup().path(), seed, args.time, !args.no_linux));
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("soak: {error}");
            ExitCode::FAILURE
        }
    }
}
