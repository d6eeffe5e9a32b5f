//! The balloon device over real memory, driven through its registers and rings.

mod backings;
mod hostile;
mod inflation;
mod lazy;
mod raw;
mod reporting;
mod statistics;
mod stress;
