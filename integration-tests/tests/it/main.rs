//! Tests on real parts. They are one program, since each program is linked and copied into lab hosts.

mod architecture;
mod bad_input;
mod boot;
mod built_in_guest;
mod config_file;
mod confinement;
mod control;
mod dashboards;
mod demo;
mod device;
mod driver;
mod faults;
mod host;
mod limits;
mod machine;
mod metrics;
mod operator;
mod overcommit;
mod packaging;
mod pmem;
mod policy;
mod released;
mod stock_linux;
mod storage;
mod terminal;
mod workloads;
