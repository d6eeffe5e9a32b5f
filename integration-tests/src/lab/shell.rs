//! Runs shell scripts in a lab host or a Linux guest. `serve.sh` is the other end.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::TIMEOUT;
use crate::process::{Ended, Running};

/// A machine that runs scripts, through the console of the VMM that it runs under.
pub struct Shell {
    /// The VMM, whose standard input and output are the machine's console.
    pub vmm: Running,
}

impl Shell {
    /// Waits for a machine that boots a [`Root`](super::Root) to be ready.
    #[track_caller]
    pub fn attach(mut vmm: Running) -> Self {
        vmm.expect("@ready");
        Self { vmm }
    }

    /// Starts a script, without waiting for it.
    pub fn begin(&mut self, script: &str) {
        self.vmm.send(&(STANDARD.encode(script) + "\n"));
    }

    /// Runs a script, which stops at its first failing command.
    #[track_caller]
    pub fn try_run(&mut self, script: &str, limit: Duration) -> Ended {
        self.begin(script);
        self.finish(limit)
    }

    /// Waits for the script that [`Self::begin`] has started.
    #[track_caller]
    pub fn finish(&mut self, limit: Duration) -> Ended {
        Self::outcome(&self.vmm.expect_within("@done ", limit))
    }

    /// Runs a command whose standard error is passed on as it comes. `limit` is for each line.
    #[track_caller]
    pub fn follow(&mut self, command: &str, limit: Duration) -> Ended {
        self.begin(&format!("{command} 2>/dev/console"));
        // A test that fails inside the machine may quote its own guest's replies. Those lines start
        // with "| ", and are not the reply to this command.
        let is_reply =
            |line: &str| line.contains("@done ") && line.ends_with(" .") && !line.starts_with("| ");
        loop {
            match self.vmm.expect_within("", limit) {
                line if is_reply(&line) => return Self::outcome(&line),
                line => eprintln!("{line}"),
            }
        }
    }

    fn outcome(reply: &str) -> Ended {
        let fields: Vec<_> = reply.split_once("@done ").unwrap().1.split(' ').collect();
        let decode =
            |text| String::from_utf8_lossy(&STANDARD.decode(text).expect(reply)).into_owned();
        Ended {
            status: fields[0].parse().ok(),
            stdout: decode(fields[1]),
            stderr: decode(fields[2]),
        }
    }

    /// Runs a script that must succeed, and returns its standard output.
    #[track_caller]
    pub fn run(&mut self, script: &str) -> String {
        let ended = self.try_run(script, TIMEOUT);
        assert_eq!(ended.status, Some(0), "{script}\n{}{}", ended.stdout, ended.stderr);
        ended.stdout
    }
}
