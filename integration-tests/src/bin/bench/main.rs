//! The benchmarks. Where a target is about speed, it is usually a ratio of figures that were
//! measured side by side, since the machine's speed drifts between runs.

mod allocator;
mod chart;
mod device;
mod driver;
mod firecracker;
mod host;
mod image;
mod job_memory;
mod job_start;
mod linux;
mod managed;
mod network;
mod policy;
mod probe;
mod snapshot;
mod volume;
mod watching;

use std::fs;
use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use ebb_integration_tests::product;
use ebb_integration_tests::report::Section;

/// Measures ebb beside its peers. Prints tables, and writes them with JSON and a chart to a folder.
#[derive(Parser)]
#[command(bin_name = "integration-tests/run bench")]
pub struct Args {
    /// What to measure [default: everything]
    suites: Vec<Suite>,

    /// A Firecracker binary to measure too
    #[arg(long, value_name = "FILE")]
    firecracker: Option<PathBuf>,

    /// Another ebb binary, such as the last release's, for the suite `snapshot` to compare with
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,

    /// A Cloud Hypervisor binary, for the suite `managed`
    #[arg(long, value_name = "FILE")]
    cloud_hypervisor: Option<PathBuf>,

    /// The VMMs of the suite `managed` [default: all that are at hand]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    peers: Vec<ebb_integration_tests::trials::managed::Peer>,

    /// Samples of each figure
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,

    /// Where the results go
    #[arg(long, value_name = "FOLDER", default_value = "target/bench")]
    out: PathBuf,

    /// The trial of the service to run; the benchmark passes this to its copy in a lab host
    #[arg(long, hide = true)]
    trial: Option<policy::Trial>,

    /// Run that trial under the classic LRU, and not MGLRU
    #[arg(long, hide = true)]
    classic: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Suite {
    /// Reporting, inflating and reuse, beside QEMU, Firecracker and a bare madvise
    Peers,
    /// Refilling under --advice auto and dontneed
    Advice,
    /// Reuse of 4 KiB pages with and without --fault-around
    FaultAround,
    /// Cost per GiB, and start-up, from small guests to large
    Scale,
    /// How soon a free returns under each pacing, and what compaction adds
    Pacing,
    /// What reporting costs a guest that churns
    Churn,
    /// The allocator beside buddy_system_allocator, and the cost of a reporting pass
    Allocator,
    /// What shuffling does to a direct-mapped cache
    Cache,
    /// What an idle VMM costs
    Idle,
    /// Booting Linux and using its disk, beside QEMU's microvm, in the lab host
    Linux,
    /// The time to a guest's first output under `ebb firecracker`, beside Firecracker
    Launch,
    /// vsock's throughput beside Firecracker's, and 1 GiB through it, in the lab host
    Vsock,
    /// Creating and loading a snapshot, beside Firecracker
    Snapshot,
    /// What each of 500 clones costs
    Clones,
    /// The time to the first output of a job from an image, beside runc and Firecracker, in the lab host
    Job,
    /// The memory of a guest from an image, when it is fresh and after a job, in the lab host
    JobMemory,
    /// What a clone gains and pays for its huge pages
    ClonePages,
    /// A trim by ebb's init beside one by the balloon, in the lab host
    InitTrim,
    /// A build on a volume beside one on the scratch disk, in the lab host
    Volume,
    /// TCP through the user-mode network beside a tap, in the lab host
    UserNetwork,
    /// `ebb host` leaving a guest its hot set, in the lab host
    HotSet,
    /// `ebb host` backing off when a hot set triples, in the lab host
    Growth,
    /// `ebb host` with a Linux guest's page cache and kernel text, in the lab host
    PageCache,
    /// Whether what `ebb trim` has returned stays returned, in the lab host
    Trim,
    /// `ebb host` dividing a budget by weight, in the lab host
    Sharing,
    /// The overcommit scenario `fleet` in the simulator, for many seeds
    SimulatedFleet,
    /// What PSI sees of faults on swap that is on a disk, in the lab host
    DiskSwap,
    /// What `ebb host` itself costs
    Service,
    /// What `ebb host`, `ebb top` and `ebb ls` cost with 1,000 idle guests
    Watching,
    /// `ebb host --manage` with libvirt, Firecracker and Cloud Hypervisor, in the lab host
    Managed,
    /// A guest that floods its queues with garbage for a minute
    Flood,
}

impl Suite {
    fn measure(self, args: &Args) -> Vec<Section> {
        match self {
            Self::Peers => vec![device::peers(args)],
            Self::Advice => vec![device::advice(args)],
            Self::FaultAround => vec![device::fault_around(args)],
            Self::Scale => vec![device::scale(args), device::start_up(args)],
            Self::Pacing => vec![driver::pacing(args), driver::compaction(args)],
            Self::Churn => vec![driver::churn(args)],
            Self::Allocator => vec![allocator::speed(args), allocator::pass(args)],
            Self::Idle => vec![linux::idle(args)],
            Self::Linux => vec![linux::beside_qemu(args)],
            Self::Launch => vec![firecracker::start_up(args)],
            Self::Vsock => vec![firecracker::vsock(args)],
            Self::Snapshot => vec![snapshot::beside_firecracker(args)],
            Self::Clones => vec![snapshot::many_clones(args)],
            Self::Job => vec![job_start::measure(args)],
            Self::JobMemory => vec![job_memory::measure(args)],
            Self::ClonePages => vec![snapshot::page_sizes(args)],
            Self::InitTrim => vec![image::trim(args)],
            Self::Volume => vec![volume::beside_scratch(args)],
            Self::UserNetwork => vec![network::beside_tap(args)],
            Self::HotSet => vec![policy::hot_set()],
            Self::Growth => vec![policy::growth()],
            Self::PageCache => vec![policy::page_cache()],
            Self::Trim => vec![policy::trim()],
            Self::Sharing => vec![policy::sharing()],
            Self::SimulatedFleet => vec![policy::simulated_fleet()],
            Self::DiskSwap => vec![policy::disk_swap()],
            Self::Service => vec![policy::cost()],
            Self::Watching => vec![watching::cost()],
            Self::Managed => vec![managed::peers(args)],
            Self::Flood => vec![linux::flood()],
            Self::Cache => vec![allocator::cache()],
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args = Args::parse();
    // A suite that needs a lab host runs this program again inside it, and reads the JSON that it
    // prints.
    if ebb_integration_tests::environment::is_in_lab() {
        let results = match args.trial {
            Some(trial) => serde_json::to_string(&trial.run(args.classic)),
            None if args.suites == [Suite::Managed] => {
                serde_json::to_string(&managed::trial(args.peers[0]))
            }
            None => serde_json::to_string(&args.suites[0].measure(&args)[0]),
        };
        println!("{}", results?);
        return Ok(());
    }
    if let Some(binary) = args.firecracker.as_ref().filter(|binary| !binary.is_file()) {
        return Err(
            format!("{} is not a file; give --firecracker its binary", binary.display()).into()
        );
    }
    fs::create_dir_all(&args.out)?;
    product::binary();

    let machine = host::describe();
    let mut text = format!("{machine}\n\n");
    let mut sections = Vec::new();
    print!("{text}");
    for &suite in if args.suites.is_empty() { Suite::value_variants() } else { &args.suites } {
        for section in suite.measure(&args) {
            println!("{section}");
            text += &format!("{section}\n");
            if suite == Suite::Peers {
                chart::draw(&section, &args.out.join("peers.svg"))?;
            }
            sections.push(section);
        }
    }
    let json = serde_json::json!({ "machine": machine, "sections": sections });
    fs::write(args.out.join("results.json"), format!("{json:#}\n"))?;
    fs::write(args.out.join("results.md"), text)?;
    eprintln!("The results are in {}", args.out.display());
    Ok(())
}
