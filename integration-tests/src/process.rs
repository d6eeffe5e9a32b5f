//! Running a program, talking to it, and asking the kernel about its memory.

use std::io::{BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use procfs::process::{MemoryMap, PageInfo, Process, VmFlags};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::{TIMEOUT, eventually};

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} ended with {}:\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}

/// Runs a shell script that must succeed, and returns its standard output.
#[track_caller]
pub fn shell(script: &str) -> String {
    output_of(Command::new("sh").args(["-ec", script]))
}

/// Whether a VMM's mapping is guest RAM.
pub fn is_guest_ram(mapping: &MemoryMap) -> bool {
    mapping.extension.vm_flags.contains(VmFlags::DD | VmFlags::WR | VmFlags::NR)
}

/// A program that is killed when this is dropped.
pub struct Running {
    child: Child,
    lines: Receiver<String>,
    transcript: Vec<String>,
    log: Arc<Mutex<String>>,
    log_reader: Option<JoinHandle<()>>,
}

/// How a program ended.
#[derive(Debug)]
pub struct Ended {
    /// The exit status, or `None` if a signal killed the program.
    pub status: Option<i32>,
    /// All that the program wrote to its standard output.
    pub stdout: String,
    /// All that the program wrote to its standard error.
    pub stderr: String,
}

fn each_line(
    input: impl Read + Send + 'static,
    mut take: impl FnMut(String) + Send + 'static,
) -> JoinHandle<()> {
    thread::spawn(move || {
        for line in BufReader::new(input).split(b'\n').map_while(Result::ok) {
            take(String::from_utf8_lossy(&line).trim_end().to_owned());
        }
    })
}

impl Running {
    /// Starts a command with all three streams captured. The program is killed when the thread that
    /// started it ends.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        // SAFETY: this makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let (sender, lines) = mpsc::channel();
        each_line(child.stdout.take().unwrap(), move |line| drop(sender.send(line)));
        let log = Arc::<Mutex<String>>::default();
        let shared = Arc::clone(&log);
        let log_reader = each_line(child.stderr.take().unwrap(), move |line| {
            *shared.lock().unwrap() += &(line + "\n")
        });
        Self { child, lines, transcript: Vec::new(), log, log_reader: Some(log_reader) }
    }

    /// The program's process ID.
    pub fn pid(&self) -> i32 {
        self.child.id().cast_signed()
    }

    /// Writes to the program's standard input.
    pub fn send(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Returns another handle on the program's standard input.
    pub fn input(&self) -> std::fs::File {
        std::os::fd::AsFd::as_fd(self.child.stdin.as_ref().unwrap())
            .try_clone_to_owned()
            .unwrap()
            .into()
    }

    /// Sends the program a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for the next line of output that contains `text`.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        self.expect_within(text, TIMEOUT)
    }

    /// Like [`Self::expect`], with a time limit of the caller's.
    #[track_caller]
    pub fn expect_within(&mut self, text: &str, limit: Duration) -> String {
        let deadline = Instant::now() + limit;
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            match self.lines.recv_timeout(left) {
                Ok(line) => self.transcript.push(line),
                Err(error) => {
                    let why = if error == RecvTimeoutError::Timeout {
                        "timed out"
                    } else {
                        "output ended"
                    };
                    thread::sleep(Duration::from_millis(100));
                    panic!(
                        "{why} before {text:?}:\n| {}\n{}",
                        self.transcript.join("\n| "),
                        self.log()
                    );
                }
            }
            if let Some(line) = self.transcript.last().filter(|line| line.contains(text)) {
                return line.clone();
            }
        }
    }

    /// Passes over the lines of output that have come so far.
    pub fn skip_output(&mut self) {
        self.transcript.extend(self.lines.try_iter());
    }

    /// Whether the program has ended.
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// How many file descriptors the program has open.
    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    /// The program's standard error so far.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Waits for a line of standard error that contains `text`, and returns the rest of that line.
    #[track_caller]
    pub fn expect_log(&self, text: &str) -> String {
        let log = eventually(text, || self.log(), |log| log.contains(text));
        log.split_once(text).unwrap().1.lines().next().unwrap_or_default().to_owned()
    }

    /// Waits for the program to end.
    #[track_caller]
    pub fn wait(mut self) -> Ended {
        let status =
            eventually("the program to end", || self.child.try_wait().unwrap(), Option::is_some);
        self.transcript.extend(self.lines.iter());
        self.log_reader.take().unwrap().join().unwrap();
        Ended {
            status: status.as_ref().and_then(ExitStatus::code),
            stdout: self.transcript.join("\n"),
            stderr: self.log(),
        }
    }

    /// Waits for the program to end with status 0, and returns its standard output.
    #[track_caller]
    pub fn succeed(self) -> String {
        let ended = self.wait();
        assert_eq!(ended.status, Some(0), "{}\n{}", ended.stdout, ended.stderr);
        ended.stdout
    }

    /// The program's resident size in bytes. This is cheap enough to poll.
    pub fn resident(&self) -> u64 {
        let pages = Process::new(self.pid()).unwrap().statm().unwrap().resident;
        // A VMM that has crashed must not pass for one that has given its memory back.
        assert!(pages > 0, "it has ended:\n{}", self.log());
        pages * procfs::page_size()
    }

    /// The program's resident anonymous and shared memory in bytes, which leaves out its text.
    pub fn resident_data(&self) -> u64 {
        let status = Process::new(self.pid()).unwrap().status().unwrap();
        (status.rssanon.expect("it is running") + status.rssshmem.unwrap()) << 10
    }

    /// The bytes that the program has in swap. This is cheap enough to poll.
    pub fn swapped(&self) -> u64 {
        Process::new(self.pid()).unwrap().status().unwrap().vmswap.expect("it is running") << 10
    }

    /// The CPU time that the program has used.
    pub fn cpu(&self) -> Duration {
        let stat = Process::new(self.pid()).unwrap().stat().unwrap();
        Duration::from_millis((stat.utime + stat.stime) * 1000 / procfs::ticks_per_second())
    }

    /// The mappings of a VMM's guest RAM.
    pub fn guest_ram(&self) -> Vec<MemoryMap> {
        let ram: Vec<_> = self.mappings().into_iter().filter(is_guest_ram).collect();
        assert!(!ram.is_empty(), "no mapping looks like guest RAM:\n{}", self.log());
        ram
    }

    /// The addresses of the pages of guest RAM that are in swap.
    pub fn swapped_pages(&self) -> Vec<u64> {
        let mut map = Process::new(self.pid()).unwrap().pagemap().unwrap();
        let pages = self
            .guest_ram()
            .into_iter()
            .flat_map(|ram| (ram.address.0..ram.address.1).step_by(4096));
        let is_swapped = |&address: &u64| {
            matches!(
                map.get_info(usize::try_from(address / 4096).unwrap()).unwrap(),
                PageInfo::SwapPage(_)
            )
        };
        pages.filter(is_swapped).collect()
    }

    /// The kernel's figures for the whole process.
    pub fn memory(&self) -> Memory {
        Memory::sum(Process::new(self.pid()).unwrap().smaps_rollup().unwrap().memory_map_rollup)
    }

    /// The program's mappings, from `smaps`.
    pub fn mappings(&self) -> Vec<MemoryMap> {
        Process::new(self.pid()).unwrap().smaps().unwrap().0
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Figures from `smaps`, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    /// `Rss`, and hugetlb pages.
    pub resident: u64,
    /// `LazyFree`.
    pub lazy: u64,
    /// `AnonHugePages`.
    pub huge: u64,
    /// `Swap`.
    pub swapped: u64,
    /// The number of mappings.
    pub mappings: usize,
}

impl Memory {
    /// The total of some mappings.
    pub fn sum(mappings: impl IntoIterator<Item = MemoryMap>) -> Self {
        mappings.into_iter().fold(Self::default(), |total, mapping| {
            let field = |name| mapping.extension.map[name];
            Self {
                resident: total.resident
                    + field("Rss")
                    + field("Shared_Hugetlb")
                    + field("Private_Hugetlb"),
                lazy: total.lazy + field("LazyFree"),
                huge: total.huge + field("AnonHugePages"),
                swapped: total.swapped + field("Swap"),
                mappings: total.mappings + 1,
            }
        })
    }

    /// The total of this process's mappings that start among some addresses.
    pub fn own(addresses: Range<u64>) -> Self {
        let mappings = Process::myself().unwrap().smaps().unwrap();
        Self::sum(mappings.into_iter().filter(|mapping| addresses.contains(&mapping.address.0)))
    }
}
