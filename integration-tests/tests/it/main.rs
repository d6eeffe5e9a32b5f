//! Tests on real parts. They are one program, since each program is linked and copied into lab hosts.

mod bad_input;
mod built_in_guest;
mod demo;
mod device;
mod driver;
mod metrics;
mod stock_linux;
